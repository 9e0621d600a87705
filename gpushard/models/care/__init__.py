"""The U-Nets of CSBDeep (CARE), cryoCARE and Noise2Void, without those packages.

`folder` finds and describes such a model, `weights` reads its layers, `unet` computes them, and
`restorer` does what each tool does around its network.
"""
