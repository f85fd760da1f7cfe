/*
 * writer [forever]: prints the number in a UEFI variable and the TPM's counter. With an argument it then raises both in
 * turn until the VM is killed, and prints each new value once the firmware has acknowledged it.
 */
#include <fcntl.h>
#include <linux/fs.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define VARIABLE "/sys/firmware/efi/efivars/Count-7c1e5a52-9b0d-4e63-8f27-d4a6b3c90e11"

/* Several sectors of one number, so that a torn write would show. */
#define WORDS 1024

/* The owner's empty password, for NV index 0x1000001. */
#define OWNER "\x40\0\0\x01"
#define INDEX "\x01\0\0\x01"
#define PASSWORD "\0\0\0\x09\x40\0\0\x09\0\0\0\0\0"
/* A counter of 8 bytes that the owner reads and writes. */
#define DEFINE "\0\0\x01\x2a" OWNER PASSWORD "\0\0\0\x0e" INDEX "\0\x0b\x02\x02\0\x12\0\0\0\x08"
#define INCREMENT "\0\0\x01\x34" OWNER INDEX PASSWORD
#define READ "\0\0\x01\x4e" OWNER INDEX PASSWORD "\0\x08\0\0"
#define RC_HANDLE_2 0x28b
#define RC_NV_UNINITIALIZED 0x14a
#define RC_NV_DEFINED 0x14c

static unsigned char response[4096];

static void need(int holds, const char *what)
{
	if (!holds) {
		perror(what);
		exit(1);
	}
}

static uint32_t number_at(int offset)
{
	return (uint32_t)response[offset] << 24 | response[offset + 1] << 16 | response[offset + 2] << 8 |
	       response[offset + 3];
}

static uint32_t send(int tpm, const char *body, size_t size)
{
	unsigned char command[64] = { 0x80, 2, 0, 0, 0, size + 6 };

	memcpy(command + 6, body, size);
	need(write(tpm, command, size + 6) > 0 && read(tpm, response, sizeof(response)) >= 10, "the TPM");
	return number_at(6);
}
#define SEND(tpm, body) send(tpm, body, sizeof(body) - 1)

static uint32_t read_counter(int tpm)
{
	uint32_t code = SEND(tpm, READ);

	need(!code || code == RC_HANDLE_2 || code == RC_NV_UNINITIALIZED, "NV_Read");
	return code ? 0 : number_at(20);
}

/* The first word is the attributes. */
static uint32_t read_variable(void)
{
	uint32_t words[1 + WORDS];
	int file = open(VARIABLE, O_RDONLY), flags = 0;

	if (file < 0)
		return 0;
	need(read(file, words, sizeof(words)) == sizeof(words), "reading the variable");
	need(!memcmp(words + 1, words + 2, (WORDS - 1) * sizeof(*words)), "the variable is torn");
	need(!ioctl(file, FS_IOC_SETFLAGS, &flags), "making the variable writable");
	close(file);
	return words[1];
}

int main(int argc, char **argv)
{
	int tpm = open("/dev/tpm0", O_RDWR), file;
	uint32_t words[1 + WORDS] = { 7 }, variable, counter, code;

	need(tpm >= 0, "/dev/tpm0");
	setvbuf(stdout, NULL, _IOLBF, 0);
	variable = read_variable();
	counter = read_counter(tpm);
	printf("found %u %u\n", variable, counter);
	if (argc < 2)
		return 0;

	code = SEND(tpm, DEFINE);
	need(!code || code == RC_NV_DEFINED, "NV_DefineSpace");
	need((file = open(VARIABLE, O_WRONLY | O_CREAT, 0644)) >= 0, "opening the variable");
	for (;;) {
		variable++;
		for (int word = 1; word <= WORDS; word++)
			words[word] = variable;
		need(write(file, words, sizeof(words)) == sizeof(words), "writing the variable");
		printf("stored %u %u\n", variable, counter);
		need(!SEND(tpm, INCREMENT), "NV_Increment");
		printf("stored %u %u\n", variable, ++counter);
	}
}
