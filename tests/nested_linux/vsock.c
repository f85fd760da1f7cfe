/* With no argument, echoes one vsock connection on port 7. With one, joins stdio to that Unix socket. */

#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

static int copy(int from, int to)
{
	static char buffer[1 << 16];
	ssize_t length;

	while ((length = read(from, buffer, sizeof(buffer))) > 0)
		if (write(to, buffer, length) != length)
			return 1;
	shutdown(to, SHUT_WR);
	return length != 0;
}

int main(int argc, char **argv)
{
	struct sockaddr_vm port = { .svm_family = AF_VSOCK, .svm_port = 7, .svm_cid = VMADDR_CID_ANY };
	struct sockaddr_un path = { .sun_family = AF_UNIX };
	int end = socket(argc > 1 ? AF_UNIX : AF_VSOCK, SOCK_STREAM, 0);

	if (argc > 1) {
		strncpy(path.sun_path, argv[1], sizeof(path.sun_path) - 1);
		if (connect(end, (struct sockaddr *)&path, sizeof(path)))
			return 1;
		return fork() ? copy(end, 1) : copy(0, end);
	}
	if (bind(end, (struct sockaddr *)&port, sizeof(port)) || listen(end, 1) || daemon(0, 1))
		return 1;
	end = accept(end, 0, 0);
	return copy(end, end);
}
