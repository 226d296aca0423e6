"""The jobs of `grade`: compiling, running and checking a candidate."""
