<domain type="kvm">
  <name>train</name>
  <uuid>b1606be7-4b3e-5081-895a-9d62da21fc82</uuid>
  <metadata>
    <vnpu:vm xmlns:vnpu="urn:vnpu:domain:1" skeleton="909bfbf3093a7f4c" parts="@type=7386dc os@firmware=2ae51a cpu@mode=99e68d os/type=9ff7cb features/acpi=3b0214 features/apic=ca426f" owns="1-2,8-9,17-18,24-25">
      <vnpu:slice name="gpu0" card="pci_0000_03_00_0"/>
      <vnpu:slice name="gpu1" card="pci_0000_83_00_0"/>
      <vnpu:device kind="pci" members="0000:03:00.0 0000:03:00.1"/>
      <vnpu:device kind="pci" members="0000:83:00.0 0000:83:00.1"/>
    </vnpu:vm>
  </metadata>
  <memory unit="KiB">67108864</memory>
  <vcpu placement="static">8</vcpu>
  <iothreads>1</iothreads>
  <cputune>
    <vcpupin vcpu="0" cpuset="1"/>
    <vcpupin vcpu="1" cpuset="17"/>
    <vcpupin vcpu="2" cpuset="2"/>
    <vcpupin vcpu="3" cpuset="18"/>
    <vcpupin vcpu="4" cpuset="8"/>
    <vcpupin vcpu="5" cpuset="24"/>
    <vcpupin vcpu="6" cpuset="9"/>
    <vcpupin vcpu="7" cpuset="25"/>
    <emulatorpin cpuset="0,3-7,10-16,19-23,26-31"/>
    <iothreadpin iothread="1" cpuset="0,3-7,10-16,19-23,26-31"/>
  </cputune>
  <numatune>
    <memory mode="strict" nodeset="0-1"/>
    <memnode cellid="0" mode="strict" nodeset="0"/>
    <memnode cellid="1" mode="strict" nodeset="1"/>
  </numatune>
  <os firmware="efi">
    <type arch="x86_64" machine="q35">hvm</type>
  </os>
  <features>
    <acpi/>
    <apic/>
  </features>
  <cpu mode="host-passthrough">
    <topology sockets="2" cores="2" threads="2"/>
    <feature policy="require" name="topoext"/>
    <numa>
      <cell id="0" cpus="0-3" memory="33554432" unit="KiB">
        <distances>
          <sibling id="0" value="10"/>
          <sibling id="1" value="22"/>
        </distances>
      </cell>
      <cell id="1" cpus="4-7" memory="33554432" unit="KiB">
        <distances>
          <sibling id="0" value="22"/>
          <sibling id="1" value="10"/>
        </distances>
      </cell>
    </numa>
    <maxphysaddr mode="passthrough"/>
  </cpu>
  <clock offset="utc"/>
  <devices>
    <disk type="file" device="disk">
      <driver name="qemu" type="qcow2" iothread="1"/>
      <source file="/var/lib/libvirt/images/vnpu-0123abcd-train/disk.qcow2">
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
      <pcihole64 unit="KiB">268435456</pcihole64>
    </controller>
    <controller type="pci" index="1" model="pcie-root-port"/>
    <controller type="pci" index="2" model="pcie-root-port"/>
    <controller type="pci" index="3" model="pcie-root-port"/>
    <controller type="pci" index="4" model="pcie-root-port"/>
    <controller type="pci" index="5" model="pcie-expander-bus">
      <target busNr="232">
        <node>0</node>
      </target>
    </controller>
    <controller type="pci" index="6" model="pcie-root-port">
      <address type="pci" domain="0x0000" bus="0x05" slot="0x00" function="0x0"/>
    </controller>
    <controller type="pci" index="7" model="pcie-expander-bus">
      <target busNr="208">
        <node>1</node>
      </target>
    </controller>
    <controller type="pci" index="8" model="pcie-root-port">
      <address type="pci" domain="0x0000" bus="0x07" slot="0x00" function="0x0"/>
    </controller>
    <controller type="pci" index="9" model="pcie-root-port">
      <address type="pci" domain="0x0000" bus="0x05" slot="0x01" function="0x0"/>
    </controller>
    <controller type="pci" index="10" model="pcie-root-port">
      <address type="pci" domain="0x0000" bus="0x07" slot="0x01" function="0x0"/>
    </controller>
    <serial type="pty">
      <log file="/var/lib/libvirt/images/vnpu-0123abcd-train/console.log" append="off"/>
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
        <address domain="0x0000" bus="0x03" slot="0x00" function="0x0"/>
      </source>
      <address type="pci" domain="0x0000" bus="0x06" slot="0x00" function="0x0" multifunction="on"/>
    </hostdev>
    <hostdev mode="subsystem" type="pci" managed="no">
      <driver name="vfio"/>
      <source>
        <address domain="0x0000" bus="0x03" slot="0x00" function="0x1"/>
      </source>
      <address type="pci" domain="0x0000" bus="0x06" slot="0x00" function="0x1"/>
    </hostdev>
    <hostdev mode="subsystem" type="pci" managed="no">
      <driver name="vfio"/>
      <source>
        <address domain="0x0000" bus="0x83" slot="0x00" function="0x0"/>
      </source>
      <address type="pci" domain="0x0000" bus="0x08" slot="0x00" function="0x0" multifunction="on"/>
    </hostdev>
    <hostdev mode="subsystem" type="pci" managed="no">
      <driver name="vfio"/>
      <source>
        <address domain="0x0000" bus="0x83" slot="0x00" function="0x1"/>
      </source>
      <address type="pci" domain="0x0000" bus="0x08" slot="0x00" function="0x1"/>
    </hostdev>
  </devices>
  <qemu:commandline xmlns:qemu="http://libvirt.org/schemas/domain/qemu/1.0">
    <qemu:arg value="-fw_cfg"/>
    <qemu:arg value="name=opt/ovmf/X-PciMmio64Mb,string=262144"/>
  </qemu:commandline>
</domain>
