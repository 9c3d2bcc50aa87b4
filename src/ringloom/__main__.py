"""`python -m ringloom`, which `torchrun -m ringloom` also starts."""

from ringloom.cli import main

main()
