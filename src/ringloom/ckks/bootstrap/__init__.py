"""The bootstrap: its variants, and its steps."""
