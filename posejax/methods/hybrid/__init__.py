"""`hybrid` and `hybrid_rgb`: dense object coordinates from a lightweight network, solved by weighted PnP."""
