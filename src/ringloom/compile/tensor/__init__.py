"""The tensor stage of a circuit: linear maps, functions of one variable, and programs made of them."""
