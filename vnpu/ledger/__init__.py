"""The record of what is claimed, and the journal of steps that made it so."""
