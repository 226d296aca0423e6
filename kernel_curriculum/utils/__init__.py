"""General utilities that know nothing about tasks or curricula."""
