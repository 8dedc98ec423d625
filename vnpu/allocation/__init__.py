"""What is free, how many more fit, and which cards, nodes and CPUs to choose. It is pure, and alone counts capacity."""
