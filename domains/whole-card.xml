<domain type="kvm">
  <name>tenant</name>
  <uuid>f15926c8-81a2-5bc4-a184-d48e08dfc5f3</uuid>
  <metadata>
    <vnpu:vm xmlns:vnpu="urn:vnpu:domain:1">
      <vnpu:slice name="whole" card="npu0"/>
    </vnpu:vm>
  </metadata>
  <memory unit="KiB">4194304</memory>
  <vcpu placement="static" cpuset="1-2">2</vcpu>
  <cputune>
    <vcpupin vcpu="0" cpuset="1"/>
    <vcpupin vcpu="1" cpuset="2"/>
    <emulatorpin cpuset="1-2"/>
  </cputune>
  <os firmware="efi">
    <type arch="x86_64" machine="q35">hvm</type>
  </os>
  <features>
    <acpi/>
    <apic/>
    <ioapic driver="qemu"/>
  </features>
  <cpu mode="host-passthrough"/>
  <clock offset="utc"/>
  <devices>
    <disk type="file" device="disk">
      <driver name="qemu" type="qcow2"/>
      <source file="/var/lib/libvirt/images/vnpu-0123abcd-tenant/disk.qcow2">
        <seclabel model="dac" relabel="no"/>
      </source>
      <target dev="vda" bus="virtio"/>
    </disk>
    <disk type="file" device="disk">
      <driver name="qemu" type="raw"/>
      <source file="/var/lib/libvirt/images/vnpu-0123abcd-tenant/payload.squashfs">
        <seclabel model="dac" relabel="no"/>
      </source>
      <target dev="vdb" bus="virtio"/>
      <readonly/>
      <serial>vnpu-payload</serial>
    </disk>
    <controller type="usb" model="none"/>
    <controller type="pci" index="0" model="pcie-root"/>
    <controller type="pci" index="1" model="pcie-root-port"/>
    <shmem name="vnpu-whole">
      <model type="ivshmem-doorbell"/>
      <server path="/run/vnpu/0123abcd/ports/whole/ivshmem.sock"/>
      <msi vectors="1" ioeventfd="off"/>
      <address type="pci" domain="0x0000" bus="0x01" slot="0x00" function="0x0"/>
    </shmem>
    <serial type="pty">
      <log file="/var/lib/libvirt/images/vnpu-0123abcd-tenant/console.log" append="off"/>
    </serial>
    <channel type="unix">
      <target type="virtio" name="org.qemu.guest_agent.0"/>
    </channel>
    <rng model="virtio">
      <backend model="random">/dev/urandom</backend>
    </rng>
    <iommu model="intel">
      <driver intremap="on" caching_mode="on"/>
    </iommu>
  </devices>
</domain>
