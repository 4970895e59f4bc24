"""One thin file for each command. `python scripts/train.py` equals `handgrad train`."""
