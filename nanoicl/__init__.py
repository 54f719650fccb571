"""What any training script needs. Of the lessons, only model.py is ever imported here."""
