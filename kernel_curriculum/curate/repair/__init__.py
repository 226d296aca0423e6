"""`repair`: searches for a perturbation that removes a task's defects, and writes it into the source."""
