"""Models of tables. A model is read once into *features*, from which its columns and its tensor code follow."""
