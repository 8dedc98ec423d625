"""A state folder's log: a JSON object for each line, which every command and daemon appends to."""
