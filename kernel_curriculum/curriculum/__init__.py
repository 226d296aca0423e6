"""The curriculum format: reading, writing and validation. It needs neither torch nor the network."""
