"""What cards and slices are doing: samples, metrics, alerts and profiles."""
