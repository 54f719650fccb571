"""The study of Curricula: its runs, its claims and its figures."""
