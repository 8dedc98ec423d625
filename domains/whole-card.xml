<domain type="kvm">
  <name>tenant</name>
  <uuid>f15926c8-81a2-5bc4-a184-d48e08dfc5f3</uuid>
  <metadata>
    <vnpu:vm xmlns:vnpu="urn:vnpu:domain:1" skeleton="a4d773e35ee28d0d" parts="@type=7386dc os@firmware=2ae51a cpu@mode=99e68d os/type=9ff7cb os/firmware=10d3a7 features/acpi=3b0214 features/apic=ca426f features/ioapic=bf56f7 devices/iommu=b8ff8c disk:payload.squashfs=d92a9a" owns="1-2">
      <vnpu:slice name="whole" card="npu0"/>
      <vnpu:device kind="ivshmem" members="vnpu-whole"/>
    </vnpu:vm>
  </metadata>
  <memory unit="KiB">4194304</memory>
  <vcpu placement="static">2</vcpu>
  <iothreads>1</iothreads>
  <cputune>
    <vcpupin vcpu="0" cpuset="1"/>
    <vcpupin vcpu="1" cpuset="2"/>
    <emulatorpin cpuset="0"/>
    <iothreadpin iothread="1" cpuset="0"/>
  </cputune>
  <numatune>
    <memory mode="strict" nodeset="0"/>
  </numatune>
  <os firmware="efi">
    <type arch="x86_64" machine="q35">hvm</type>
    <firmware>
      <feature enabled="no" name="secure-boot"/>
    </firmware>
  </os>
  <features>
    <acpi/>
    <apic/>
    <ioapic driver="qemu"/>
  </features>
  <cpu mode="host-passthrough">
    <topology sockets="1" cores="2" threads="1"/>
  </cpu>
  <clock offset="utc"/>
  <devices>
    <disk type="file" device="disk">
      <driver name="qemu" type="qcow2" iothread="1"/>
      <source file="/var/lib/libvirt/images/vnpu-0123abcd-tenant/disk.qcow2">
        <seclabel model="dac" relabel="no"/>
      </source>
      <target dev="vda" bus="virtio"/>
      <address type="pci" domain="0x0000" bus="0x01" slot="0x00" function="0x0"/>
    </disk>
    <disk type="file" device="disk">
      <driver name="qemu" type="raw"/>
      <source file="/var/lib/libvirt/images/vnpu-0123abcd-tenant/payload.squashfs">
        <seclabel model="dac" relabel="no"/>
      </source>
      <target dev="vdb" bus="virtio"/>
      <readonly/>
      <serial>vnpu-payload</serial>
      <address type="pci" domain="0x0000" bus="0x02" slot="0x00" function="0x0"/>
    </disk>
    <controller type="usb" model="none"/>
    <controller type="virtio-serial" index="0">
      <address type="pci" domain="0x0000" bus="0x03" slot="0x00" function="0x0"/>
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
      <log file="/var/lib/libvirt/images/vnpu-0123abcd-tenant/console.log" append="off"/>
    </serial>
    <channel type="unix">
      <target type="virtio" name="org.qemu.guest_agent.0"/>
    </channel>
    <rng model="virtio">
      <backend model="random">/dev/urandom</backend>
      <address type="pci" domain="0x0000" bus="0x04" slot="0x00" function="0x0"/>
    </rng>
    <memballoon model="virtio">
      <address type="pci" domain="0x0000" bus="0x05" slot="0x00" function="0x0"/>
    </memballoon>
    <iommu model="intel">
      <driver intremap="on" caching_mode="on"/>
    </iommu>
    <shmem name="vnpu-whole">
      <model type="ivshmem-doorbell"/>
      <server path="/run/vnpu/0123abcd/ports/whole/ivshmem.sock"/>
      <msi vectors="1" ioeventfd="off"/>
      <address type="pci" domain="0x0000" bus="0x06" slot="0x00" function="0x0"/>
    </shmem>
  </devices>
</domain>
