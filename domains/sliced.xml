<domain type="kvm">
  <name>infer</name>
  <uuid>810bfad3-7ae8-59d1-a2b2-f2ddf1848222</uuid>
  <metadata>
    <vnpu:vm xmlns:vnpu="urn:vnpu:domain:1" skeleton="78240fe557f2c55f" parts="@type=7386dc cpu@mode=99e68d os/type=9ff7cb features/acpi=3b0214 features/apic=ca426f features/ioapic=bf56f7 devices/iommu=b8ff8c disk:payload.squashfs=74d013" owns="">
      <vnpu:slice name="a" card="npu0"/>
      <vnpu:device kind="ivshmem" members="vnpu-a"/>
    </vnpu:vm>
  </metadata>
  <memory unit="KiB">2097152</memory>
  <vcpu placement="static" cpuset="0-2">4</vcpu>
  <cputune>
    <emulatorpin cpuset="0-2"/>
  </cputune>
  <numatune>
    <memory mode="strict" nodeset="0"/>
  </numatune>
  <os>
    <type arch="x86_64" machine="q35">hvm</type>
  </os>
  <features>
    <acpi/>
    <apic/>
    <ioapic driver="qemu"/>
  </features>
  <cpu mode="host-passthrough">
    <topology sockets="1" cores="4" threads="1"/>
  </cpu>
  <clock offset="utc"/>
  <devices>
    <disk type="file" device="disk">
      <driver name="qemu" type="qcow2"/>
      <source file="/var/lib/libvirt/images/vnpu-0123abcd-infer/disk.qcow2">
        <seclabel model="dac" relabel="no"/>
      </source>
      <target dev="vda" bus="virtio"/>
      <address type="pci" domain="0x0000" bus="0x01" slot="0x00" function="0x0"/>
    </disk>
    <disk type="file" device="disk">
      <driver name="qemu" type="raw"/>
      <source file="/var/lib/libvirt/images/vnpu-0123abcd-infer/payload.squashfs">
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
      <log file="/var/lib/libvirt/images/vnpu-0123abcd-infer/console.log" append="off"/>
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
    <shmem name="vnpu-a">
      <model type="ivshmem-doorbell"/>
      <server path="/run/vnpu/0123abcd/ports/a/ivshmem.sock"/>
      <msi vectors="1" ioeventfd="off"/>
      <address type="pci" domain="0x0000" bus="0x06" slot="0x00" function="0x0"/>
    </shmem>
  </devices>
</domain>
