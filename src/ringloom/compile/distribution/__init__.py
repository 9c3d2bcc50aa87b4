"""Decides which rank runs what: `prices` weighs it, `shares` splits a transform, `schedule` places the rest."""
