/* A multiboot program that stands in for the lab's guests, since Linux would not boot under two emulators.
 * It prints each PCI function on the serial port, and exercises those that it knows. */

typedef unsigned int word;

enum { EDU = 0x11e81234, MTTY = 0x32534348, EDU_BUFFER = 0x40000, BYTES = 64 };

asm(".text; .align 4; .long 0x1badb002, 0, -0x1badb002;"
    ".globl start; start: mov $0x200000, %esp; call probe; 1: hlt; jmp 1b");

static void out8(short port, char value) { asm volatile("outb %0, %1" : : "a"(value), "d"(port)); }
static void out32(short port, word value) { asm volatile("outl %0, %1" : : "a"(value), "d"(port)); }
static word in32(short port) { word value; asm volatile("inl %1, %0" : "=a"(value) : "d"(port)); return value; }
static unsigned char in8(short port) { char value; asm volatile("inb %1, %0" : "=a"(value) : "d"(port)); return value; }

static void print(const char *text) { while (*text) out8(0x3f8, *text++); }
static void hex(word value, int digits) { while (digits--) out8(0x3f8, "0123456789abcdef"[value >> 4 * digits & 15]); }

static word config(word function, word offset) { out32(0xcf8, 1u << 31 | function << 8 | offset); return in32(0xcfc); }
static void enable(word function) { word command = config(function, 4); out32(0xcfc, (command & 0xffff) | 7); }

static void transfer(volatile word *edu, word source, word target, word direction)
{
    edu[0x80 / 4] = source, edu[0x88 / 4] = target, edu[0x90 / 4] = BYTES, edu[0x98 / 4] = 1 | direction;
    while (edu[0x98 / 4] & 1) {}
}

static void try_edu(word function)
{
    static volatile unsigned char sent[BYTES], received[BYTES];
    volatile word *edu = (word *)(config(function, 0x10) & ~15);
    int same = 0;

    for (int i = 0; i < BYTES; i++) sent[i] = i + 1, received[i] = 0;
    transfer(edu, (word)sent, EDU_BUFFER, 0);
    transfer(edu, EDU_BUFFER, (word)received, 2);
    for (int i = 0; i < BYTES; i++) same += sent[i] == received[i];
    print(" id="), hex(edu[0], 8), print(same == BYTES ? " dma=ok" : " dma=wrong");
}

static void try_mtty(word function)
{
    short port = config(function, 0x10) & ~3;

    out8(port, 'x');  /* It loops back what is sent. */
    print(in8(port) == 'x' ? " loopback=ok" : " loopback=wrong");
}

void probe(void)
{
    for (word function = 0; function < 1 << 16; function++) {
        word ids = config(function, 0);

        if (ids == ~0u) {
            if (function % 8 == 0) function += 7;
            continue;
        }
        hex(function >> 8, 2), print(":"), hex(function >> 3 & 31, 2), print("."), hex(function & 7, 1);
        print(" "), hex(ids, 4), print(":"), hex(ids >> 16, 4);
        if (ids == EDU || ids == MTTY) enable(function), ids == EDU ? try_edu(function) : try_mtty(function);
        print("\n");
    }
    print("probe done\n");
}
