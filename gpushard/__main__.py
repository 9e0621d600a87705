from gpushard.cli import main

main()
