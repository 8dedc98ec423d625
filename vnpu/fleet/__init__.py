"""Several hosts: commands over SSH, and OpenStack Placement to choose among them."""
