"""What a client needs of a circuit: its interface, keys, and encrypted tensors. It never loads the compiler."""
