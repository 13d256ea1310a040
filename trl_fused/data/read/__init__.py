"""Files to records: dicts as the file holds them, each with its line or row."""
