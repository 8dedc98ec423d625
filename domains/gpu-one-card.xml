<domain type="kvm">
  <name>render</name>
  <uuid>5c19321a-115a-59c6-ae7a-e4c2d68c2f53</uuid>
  <metadata>
    <vnpu:vm xmlns:vnpu="urn:vnpu:domain:1" skeleton="7aec0e67d36e3498" parts="@type=7386dc os@firmware=2ae51a cpu@mode=99e68d os/type=9ff7cb features/acpi=3b0214 features/apic=ca426f" owns="8-9,24-25,31">
      <vnpu:slice name="gpu" card="pci_0000_83_00_0"/>
      <vnpu:device kind="pci" members="0000:83:00.0 0000:83:00.1"/>
    </vnpu:vm>
  </metadata>
  <memory unit="KiB">16777216</memory>
  <memoryBacking>
    <hugepages>
      <page size="1048576" unit="KiB"/>
    </hugepages>
  </memoryBacking>
  <vcpu current="4" placement="static">8</vcpu>
  <vcpus>
    <vcpu id="0" enabled="yes" hotpluggable="no"/>
    <vcpu id="1" enabled="yes" hotpluggable="yes"/>
    <vcpu id="2" enabled="yes" hotpluggable="yes"/>
    <vcpu id="3" enabled="yes" hotpluggable="yes"/>
    <vcpu id="4" enabled="no" hotpluggable="yes"/>
    <vcpu id="5" enabled="no" hotpluggable="yes"/>
    <vcpu id="6" enabled="no" hotpluggable="yes"/>
    <vcpu id="7" enabled="no" hotpluggable="yes"/>
  </vcpus>
  <iothreads>1</iothreads>
  <cputune>
    <vcpupin vcpu="0" cpuset="8"/>
    <vcpupin vcpu="1" cpuset="24"/>
    <vcpupin vcpu="2" cpuset="9"/>
    <vcpupin vcpu="3" cpuset="25"/>
    <vcpupin vcpu="4" cpuset="10-15,26-30"/>
    <vcpupin vcpu="5" cpuset="10-15,26-30"/>
    <vcpupin vcpu="6" cpuset="10-15,26-30"/>
    <vcpupin vcpu="7" cpuset="10-15,26-30"/>
    <emulatorpin cpuset="31"/>
    <iothreadpin iothread="1" cpuset="31"/>
  </cputune>
  <numatune>
    <memory mode="strict" nodeset="1"/>
  </numatune>
  <os firmware="efi">
    <type arch="x86_64" machine="q35">hvm</type>
  </os>
  <features>
    <acpi/>
    <apic/>
  </features>
  <cpu mode="host-passthrough">
    <topology sockets="1" cores="4" threads="2"/>
    <feature policy="require" name="topoext"/>
    <maxphysaddr mode="passthrough"/>
  </cpu>
  <clock offset="utc"/>
  <devices>
    <disk type="file" device="disk">
      <driver name="qemu" type="qcow2" iothread="1"/>
      <source file="/var/lib/libvirt/images/vnpu-0123abcd-render/disk.qcow2">
        <seclabel model="dac" relabel="no"/>
      </source>
      <target dev="vda" bus="virtio"/>
      <address type="pci" domain="0x0000" bus="0x01" slot="0x00" function="0x0"/>
    </disk>
    <controller type="usb" model="none"/>
    <controller type="virtio-serial" index="0">
      <address type="pci" domain="0x0000" bus="0x02" slot="0x00" function="0x0"/>
    </controller>
    <controller type="pci" index="0" model="pcie-root">
      <pcihole64 unit="KiB">134217728</pcihole64>
    </controller>
    <controller type="pci" index="1" model="pcie-root-port"/>
    <controller type="pci" index="2" model="pcie-root-port"/>
    <controller type="pci" index="3" model="pcie-root-port"/>
    <controller type="pci" index="4" model="pcie-root-port"/>
    <controller type="pci" index="5" model="pcie-root-port"/>
    <controller type="pci" index="6" model="pcie-root-port"/>
    <controller type="pci" index="7" model="pcie-root-port"/>
    <serial type="pty">
      <log file="/var/lib/libvirt/images/vnpu-0123abcd-render/console.log" append="off"/>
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
        <address domain="0x0000" bus="0x83" slot="0x00" function="0x0"/>
      </source>
      <address type="pci" domain="0x0000" bus="0x05" slot="0x00" function="0x0" multifunction="on"/>
    </hostdev>
    <hostdev mode="subsystem" type="pci" managed="no">
      <driver name="vfio"/>
      <source>
        <address domain="0x0000" bus="0x83" slot="0x00" function="0x1"/>
      </source>
      <address type="pci" domain="0x0000" bus="0x05" slot="0x00" function="0x1"/>
    </hostdev>
  </devices>
  <qemu:commandline xmlns:qemu="http://libvirt.org/schemas/domain/qemu/1.0">
    <qemu:arg value="-fw_cfg"/>
    <qemu:arg value="name=opt/ovmf/X-PciMmio64Mb,string=131072"/>
  </qemu:commandline>
</domain>
