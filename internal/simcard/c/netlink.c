// RDMA's netlink, which answers one question: whether fork copies pinned pages. The rest are
// refused, so libibverbs looks for devices in sysfs. A socket's state is its own, with no lock.
#include "simcard.h"

#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>

static const u16 SYS_GET = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_SYS_GET);

int netlink_request(struct file *file, const struct msghdr *message) {
	const struct nlmsghdr *request = message->msg_iov->iov_base;
	file->sequence = request->nlmsg_seq;
	return request->nlmsg_type == SYS_GET ? 0 : EOPNOTSUPP;
}

size_t netlink_reply(struct file *file, struct msghdr *message) {
	struct {
		struct nlmsghdr header;
		struct nlattr attribute;
		u8 value, padding[3];
	} reply = {
		.header = {.nlmsg_len = sizeof reply, .nlmsg_type = SYS_GET, .nlmsg_seq = file->sequence},
		// Older kernels answer too, but only with the namespace mode.
		.attribute = {NLA_HDRLEN + 1, machine.copy_on_fork ? RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK : RDMA_NLDEV_SYS_ATTR_NETNS_MODE},
		.value = 1,
	};
	memcpy(message->msg_iov->iov_base, &reply, sizeof reply);
	*(struct sockaddr_nl *)message->msg_name = (struct sockaddr_nl){.nl_family = AF_NETLINK};
	message->msg_namelen = sizeof(struct sockaddr_nl);
	message->msg_controllen = message->msg_flags = 0;
	return sizeof reply;
}
