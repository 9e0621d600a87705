"""Run the U-Nets of CSBDeep (CARE), cryoCARE and Noise2Void without those packages.

`folder` finds such a model and reads its configuration, and `weights` reads its layers. `unet`
computes the network. `restorer` adds the normalisation and padding that each package applies.
"""
