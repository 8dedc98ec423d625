"""What marks a PCI function as a vNPU, and where its registers are."""

IVSHMEM_ID = (0x1AF4, 0x1110)
CLASS = 0x120000  # A processing accelerator.
# A host can choose the ID, and real cards share the class, so a vendor-specific capability names the device.
SIGNATURE_OFFSET, SIGNATURE = 0x44, b"vNPU"
COMMAND, MEMORY_ENABLED, BUS_MASTER = 4, 0b010, 0b100
REGISTER_BAR, MSIX_BAR, WINDOW_BAR, CONFIG_REGION = 0, 1, 2, 7
DOORBELL_OFFSET = 12
MSI_INDEX, MSIX_INDEX = 1, 2
