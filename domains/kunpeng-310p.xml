<domain type="kvm">
  <name>ascend</name>
  <uuid>ba98ff56-84a2-5865-b7be-cd1a5e74bb6b</uuid>
  <metadata>
    <vnpu:vm xmlns:vnpu="urn:vnpu:domain:1" skeleton="ca163c89c77e2c48" parts="@type=7386dc os@firmware=2ae51a cpu@mode=99e68d os/type=977c24 features/acpi=3b0214 features/gic=7a0d87" owns="1-8">
      <vnpu:slice name="ascend-custom_pci_19e5_d500-0" card="pci_0000_01_00_0"/>
      <vnpu:slice name="ascend-custom_pci_19e5_d500-1" card="pci_0000_02_00_0"/>
      <vnpu:device kind="pci" members="0000:01:00.0"/>
      <vnpu:device kind="pci" members="0000:02:00.0"/>
    </vnpu:vm>
  </metadata>
  <memory unit="KiB">16777216</memory>
  <memoryBacking>
    <hugepages>
      <page size="1048576" unit="KiB"/>
    </hugepages>
  </memoryBacking>
  <vcpu placement="static">8</vcpu>
  <iothreads>1</iothreads>
  <cputune>
    <vcpupin vcpu="0" cpuset="1"/>
    <vcpupin vcpu="1" cpuset="2"/>
    <vcpupin vcpu="2" cpuset="3"/>
    <vcpupin vcpu="3" cpuset="4"/>
    <vcpupin vcpu="4" cpuset="5"/>
    <vcpupin vcpu="5" cpuset="6"/>
    <vcpupin vcpu="6" cpuset="7"/>
    <vcpupin vcpu="7" cpuset="8"/>
    <emulatorpin cpuset="0,9-23"/>
    <iothreadpin iothread="1" cpuset="0,9-23"/>
  </cputune>
  <numatune>
    <memory mode="strict" nodeset="0"/>
  </numatune>
  <os firmware="efi">
    <type arch="aarch64" machine="virt">hvm</type>
  </os>
  <features>
    <acpi/>
    <gic version="host"/>
  </features>
  <cpu mode="host-passthrough">
    <topology sockets="1" cores="8" threads="1"/>
  </cpu>
  <clock offset="utc"/>
  <devices>
    <disk type="file" device="disk">
      <driver name="qemu" type="qcow2" iothread="1"/>
      <source file="/var/lib/libvirt/images/vnpu-0123abcd-ascend/disk.qcow2">
        <seclabel model="dac" relabel="no"/>
      </source>
      <target dev="vda" bus="virtio"/>
      <address type="pci" domain="0x0000" bus="0x01" slot="0x00" function="0x0"/>
    </disk>
    <controller type="usb" model="none"/>
    <controller type="virtio-serial" index="0">
      <address type="pci" domain="0x0000" bus="0x02" slot="0x00" function="0x0"/>
    </controller>
    <controller type="pci" index="0" model="pcie-root"/>
    <controller type="pci" index="1" model="pcie-root-port"/>
    <controller type="pci" index="2" model="pcie-root-port"/>
    <controller type="pci" index="3" model="pcie-root-port"/>
    <controller type="pci" index="4" model="pcie-root-port"/>
    <controller type="pci" index="5" model="pcie-root-port"/>
    <controller type="pci" index="6" model="pcie-root-port"/>
    <controller type="pci" index="7" model="pcie-root-port"/>
    <controller type="pci" index="8" model="pcie-root-port"/>
    <serial type="pty">
      <log file="/var/lib/libvirt/images/vnpu-0123abcd-ascend/console.log" append="off"/>
    </serial>
    <channel type="unix">
      <target type="virtio" name="org.qemu.guest_agent.0"/>
    </channel>
    <rng model="virtio">
      <backend model="random">/dev/urandom</backend>
      <address type="pci" domain="0x0000" bus="0x03" slot="0x00" function="0x0"/>
    </rng>
    <memballoon model="virtio">
      <address type="pci" domain="0x0000" bus="0x04" slot="0x00" function="0x0"/>
    </memballoon>
    <hostdev mode="subsystem" type="pci" managed="no">
      <driver name="vfio"/>
      <source>
        <address domain="0x0000" bus="0x01" slot="0x00" function="0x0"/>
      </source>
      <address type="pci" domain="0x0000" bus="0x05" slot="0x00" function="0x0"/>
    </hostdev>
    <hostdev mode="subsystem" type="pci" managed="no">
      <driver name="vfio"/>
      <source>
        <address domain="0x0000" bus="0x02" slot="0x00" function="0x0"/>
      </source>
      <address type="pci" domain="0x0000" bus="0x06" slot="0x00" function="0x0"/>
    </hostdev>
  </devices>
</domain>
