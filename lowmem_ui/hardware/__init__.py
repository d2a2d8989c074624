"""What this machine has: memory, disks, devices and installed libraries."""
