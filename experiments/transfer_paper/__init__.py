"""The study of Transfer: its runs, its claims and its figures."""
