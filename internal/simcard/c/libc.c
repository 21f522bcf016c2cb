// The C library's functions that reach the kernel's RDMA stack. Calls on other files pass
// through. Go makes its own system calls, so Go code sees the real /dev and /sys.
#undef _FORTIFY_SOURCE
#include "simcard.h"

#include <fcntl.h>
#include <linux/netlink.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { UVERBS_MAJOR = 231, FIRST_MINOR = 192 };
static const char NODES[] = "/dev/infiniband/", LINKS[] = "/dev/char/";

static long result(int error, long value) {
	if (!error)
		return value;
	errno = error;
	return -1;
}

// is_node is also true for the nodes of real cards, which must stay out of reach.
static bool is_node(const char *name, struct card **card) {
	unsigned index = MAX_CARDS, minor;
	if (sscanf(name, "/dev/char/231:%u", &minor) == 1)
		index = minor - FIRST_MINOR;
	else if (!strncmp(name, NODES, strlen(NODES)))
		sscanf(name + strlen(NODES), "uverbs%u", &index);
	else
		return false;
	*card = index < machine.ncards && machine.cards[index].link != LINK_UNPLUGGED ? &machine.cards[index] : NULL;
	return true;
}

static struct file *file_of_kind(int fd, enum file_kind kind) {
	struct file *file = file_at(fd);
	return file && file->kind == kind ? file : NULL;
}

static int describe_node(struct card *card, struct stat *st) {
	*st = (struct stat){.st_mode = S_IFCHR | 0666, .st_rdev = makedev(UVERBS_MAJOR, FIRST_MINOR + card->index)};
	return 0;
}

EXPORT int open(const char *name, int flags, ...) {
	va_list args;
	va_start(args, flags);
	int mode = va_arg(args, int);
	va_end(args);
	struct card *card;
	if (!is_node(name, &card))
		return syscall(SYS_openat, AT_FDCWD, name, flags, mode);
	if (!card)
		return result(ENOENT, 0);
	lock();
	card->counts.opens++;
	while (card->opens_held) {
		unlock();
		usleep(1000);
		lock();
	}
	// A device cgroup refuses with EPERM, whatever the node's mode says.
	int fd = card->forbidden ? result(EPERM, 0) : syscall(SYS_openat, AT_FDCWD, "/dev/null", flags, 0);
	if (fd >= 0)
		add_file(fd, CONTEXT_FILE, card);
	unlock();
	return fd;
}

EXPORT int stat(const char *name, struct stat *st) {
	struct card *card;
	if (!is_node(name, &card))
		return fstatat(AT_FDCWD, name, st, 0);
	return card ? describe_node(card, st) : result(ENOENT, 0);
}

EXPORT int fstat(int fd, struct stat *st) {
	struct file *context = file_of_kind(fd, CONTEXT_FILE);
	return context ? describe_node(context->card, st) : syscall(SYS_fstat, fd, st);
}

// When a node does not open, libibverbs gives udev five seconds to add a link to it, but only
// if the directory of links exists (rdma-core: util/open_cdev.c). Here it always does.
EXPORT int inotify_add_watch(int fd, const char *name, u32 mask) {
	return syscall(SYS_inotify_add_watch, fd, strcmp(name, LINKS) ? name : machine.dir, mask);
}

EXPORT int close(int fd) {
	if (file_at(fd)) {
		lock();
		remove_file(file_at(fd));
		unlock();
	}
	return syscall(SYS_close, fd);
}

// The card's registers are plain memory, which nothing reads: doorbell records say the same.
EXPORT void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
	if (file_of_kind(fd, CONTEXT_FILE))
		flags = MAP_PRIVATE | MAP_ANONYMOUS, fd = -1, offset = 0;
	return POINTER(syscall(SYS_mmap, address, length, protection, flags, fd, offset));
}

EXPORT ssize_t write(int fd, const void *buffer, size_t size) {
	struct file *context = file_of_kind(fd, CONTEXT_FILE);
	if (!context)
		return syscall(SYS_write, fd, buffer, size);
	lock();
	int error = context->card->refusing ? EIO : write_command(context, buffer);
	unlock();
	return result(error, size);
}

EXPORT int ioctl(int fd, unsigned long request, ...) {
	va_list args;
	va_start(args, request);
	void *argument = va_arg(args, void *);
	va_end(args);
	struct file *context = file_of_kind(fd, CONTEXT_FILE);
	if (!context)
		return syscall(SYS_ioctl, fd, request, argument);
	lock();
	int error = context->card->refusing ? EIO : ioctl_command(context, argument);
	unlock();
	return result(error, 0);
}

EXPORT ssize_t read(int fd, void *buffer, size_t size) {
	while (file_of_kind(fd, CHANNEL_FILE) || file_of_kind(fd, ASYNC_FILE)) {
		lock();
		int error = read_event(file_at(fd), buffer, size);
		unlock();
		if (error != EAGAIN || fcntl(fd, F_GETFL) & O_NONBLOCK)
			return result(error, size);
		if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1) < 0)
			return -1;
	}
	return syscall(SYS_read, fd, buffer, size);
}

EXPORT int poll(struct pollfd *fds, nfds_t n, int ms) {
	struct timespec timeout = {ms / 1000, ms % 1000 * 1000000};
	int ready = ppoll(fds, n, ms < 0 ? NULL : &timeout, NULL);
	for (nfds_t i = 0; i < n && ready >= 0; i++) {
		struct file *channel = file_of_kind(fds[i].fd, CHANNEL_FILE);
		if (!channel)
			continue;
		lock();
		if (!channel->events && channel->card->link == LINK_UNPLUGGED) {
			ready += !fds[i].revents;
			fds[i].revents = POLLERR;
		}
		unlock();
	}
	return ready;
}

// A routing socket stands in for RDMA's, so that it can be bound and asked its name.
EXPORT int socket(int domain, int type, int protocol) {
	bool ours = domain == AF_NETLINK && protocol == NETLINK_RDMA;
	int fd = syscall(SYS_socket, domain, type, ours ? NETLINK_ROUTE : protocol);
	if (ours && fd >= 0) {
		lock();
		add_file(fd, NETLINK_FILE, NULL);
		unlock();
	}
	return fd;
}

EXPORT ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
	struct file *file = file_of_kind(fd, NETLINK_FILE);
	return file ? result(netlink_request(file, message), message->msg_iov->iov_len) : syscall(SYS_sendmsg, fd, message, flags);
}

EXPORT ssize_t recvmsg(int fd, struct msghdr *message, int flags) {
	struct file *file = file_of_kind(fd, NETLINK_FILE);
	return file ? (ssize_t)netlink_reply(file, message) : syscall(SYS_recvmsg, fd, message, flags);
}
