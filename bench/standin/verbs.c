// A stand-in for libibverbs whose requests complete at once, so that what is
// left to measure is the caller's own cost.
//
// It has one InfiniBand device, whose queue pairs reach those of the same
// process. Sends are delivered, so that connections work. Writes are counted and
// move no bytes. It checks no keys, and is no test of correctness.

#include <errno.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { MAX_QP = 1024, MAX_SGE = 16, MAX_DEPTH = 1 << 16 };

struct channel {
	struct ibv_comp_channel base;
	struct cq *fired;
};

struct cq {
	struct ibv_cq base;
	struct ibv_wc *entries;
	unsigned head, tail, mask;
	int armed, events;
	struct cq *next_fired;
};

struct recv {
	uint64_t id;
	int num_sge;
	struct ibv_sge sges[MAX_SGE];
};

struct qp {
	struct ibv_qp base;
	struct ibv_qp_attr attr;
	struct recv *recvs;
	unsigned head, tail, depth;
};

static struct ibv_device device = {.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB, .name = "standin0"};
static struct qp *qps[MAX_QP];
static uint32_t last_qpn;
static unsigned long writes, calls;

// One spin lock guards everything. A real provider also takes one to post and to poll.
static atomic_flag busy = ATOMIC_FLAG_INIT;

static void lock(void) {
	while (atomic_flag_test_and_set_explicit(&busy, memory_order_acquire))
		sched_yield();
}

static void unlock(void) { atomic_flag_clear_explicit(&busy, memory_order_release); }

unsigned long standin_writes(void) { return writes; }
unsigned long standin_call(void) { return ++calls; }

static void *unsupported(void) {
	errno = EOPNOTSUPP;
	return NULL;
}

static int release(void *object) {
	free(object);
	return 0;
}

// Completions.

static void complete(struct ibv_cq *base, struct qp *qp, uint64_t id, enum ibv_wc_status status, enum ibv_wc_opcode op, uint32_t bytes) {
	struct cq *cq = (struct cq *)base;
	if (cq->tail - cq->head > cq->mask)
		abort(); // an overrun
	cq->entries[cq->tail++ & cq->mask] =
		(struct ibv_wc){.wr_id = id, .status = status, .opcode = op, .byte_len = bytes, .qp_num = qp->base.qp_num};
	if (!cq->armed)
		return;
	struct channel *channel = (struct channel *)base->channel;
	cq->armed = 0;
	if (cq->events++ == 0) {
		cq->next_fired = channel->fired;
		channel->fired = cq;
	}
	eventfd_write(channel->base.fd, 1);
}

static int poll_cq(struct ibv_cq *base, int room, struct ibv_wc *into) {
	struct cq *cq = (struct cq *)base;
	int n = 0;
	lock();
	while (n < room && cq->head != cq->tail)
		into[n++] = cq->entries[cq->head++ & cq->mask];
	unlock();
	return n;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only) {
	lock();
	((struct cq *)cq)->armed = cq->channel != NULL;
	unlock();
	return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
	struct channel *channel = calloc(1, sizeof *channel);
	channel->base = (struct ibv_comp_channel){.context = context, .fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK | EFD_SEMAPHORE)};
	return &channel->base;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
	close(channel->fd);
	return release(channel);
}

int ibv_get_cq_event(struct ibv_comp_channel *base, struct ibv_cq **cq, void **cq_context) {
	struct channel *channel = (struct channel *)base;
	eventfd_t one;
	if (eventfd_read(base->fd, &one))
		return -1;
	lock();
	struct cq *fired = channel->fired;
	if (--fired->events == 0)
		channel->fired = fired->next_fired;
	unlock();
	*cq = &fired->base;
	*cq_context = NULL;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned events) {}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *cq_context, struct ibv_comp_channel *channel, int vector) {
	struct cq *cq = calloc(1, sizeof *cq);
	while (cq->mask + 1 < depth)
		cq->mask = 2 * cq->mask + 1;
	cq->entries = calloc(cq->mask + 1, sizeof *cq->entries);
	cq->base = (struct ibv_cq){.context = context, .channel = channel, .cqe = depth};
	return &cq->base;
}

int ibv_destroy_cq(struct ibv_cq *base) {
	struct cq *cq = (struct cq *)base;
	lock();
	if (cq->events > 0) {
		struct cq **link = &((struct channel *)base->channel)->fired;
		while (*link != cq)
			link = &(*link)->next_fired;
		*link = cq->next_fired;
		for (eventfd_t one; cq->events > 0; cq->events--)
			eventfd_read(base->channel->fd, &one);
	}
	unlock();
	free(cq->entries);
	return release(cq);
}

// Queue pairs.

static void flush_recvs(struct qp *qp) {
	while (qp->attr.qp_state == IBV_QPS_ERR && qp->head != qp->tail)
		complete(qp->base.recv_cq, qp, qp->recvs[qp->head++ % qp->depth].id, IBV_WC_WR_FLUSH_ERR, IBV_WC_RECV, 0);
}

static enum ibv_wc_status deliver(struct qp *to, struct ibv_send_wr *wr) {
	if (!to || to->attr.qp_state == IBV_QPS_ERR)
		return IBV_WC_RETRY_EXC_ERR;
	if (to->head == to->tail)
		return IBV_WC_RNR_RETRY_EXC_ERR;
	struct recv *recv = &to->recvs[to->head++ % to->depth];
	struct ibv_sge *dst = recv->sges;
	uint32_t total = 0;
	for (int i = 0; i < wr->num_sge; i++) {
		for (struct ibv_sge src = wr->sg_list[i]; src.length > 0;) {
			if (dst == recv->sges + recv->num_sge)
				return IBV_WC_REM_INV_REQ_ERR;
			uint32_t n = src.length < dst->length ? src.length : dst->length;
			memcpy((void *)dst->addr, (void *)src.addr, n);
			src.addr += n, src.length -= n, dst->addr += n, dst->length -= n, total += n;
			dst += dst->length == 0;
		}
	}
	complete(to->base.recv_cq, to, recv->id, IBV_WC_SUCCESS, IBV_WC_RECV, total);
	return IBV_WC_SUCCESS;
}

static int post_send(struct ibv_qp *base, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
	struct qp *qp = (struct qp *)base;
	lock();
	for (; wr; wr = wr->next) {
		enum ibv_wc_status status = IBV_WC_SUCCESS;
		if (qp->attr.qp_state == IBV_QPS_ERR)
			status = IBV_WC_WR_FLUSH_ERR;
		else if (wr->opcode == IBV_WR_RDMA_WRITE)
			writes++;
		else if (wr->opcode == IBV_WR_SEND)
			status = deliver(qps[qp->attr.dest_qp_num % MAX_QP], wr);
		else
			status = IBV_WC_LOC_QP_OP_ERR;
		if (status != IBV_WC_SUCCESS || wr->send_flags & IBV_SEND_SIGNALED)
			complete(base->send_cq, qp, wr->wr_id, status, wr->opcode == IBV_WR_SEND ? IBV_WC_SEND : IBV_WC_RDMA_WRITE, 0);
	}
	unlock();
	return 0;
}

static int post_recv(struct ibv_qp *base, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
	struct qp *qp = (struct qp *)base;
	lock();
	for (; wr && qp->tail - qp->head < qp->depth && wr->num_sge <= MAX_SGE; wr = wr->next) {
		struct recv *recv = &qp->recvs[qp->tail++ % qp->depth];
		recv->id = wr->wr_id;
		recv->num_sge = wr->num_sge;
		memcpy(recv->sges, wr->sg_list, wr->num_sge * sizeof *wr->sg_list);
	}
	flush_recvs(qp);
	unlock();
	*bad = wr;
	return wr ? ENOMEM : 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
	if (init->qp_type != IBV_QPT_RC || init->srq)
		return unsupported();
	struct qp *qp = calloc(1, sizeof *qp);
	qp->depth = init->cap.max_recv_wr;
	qp->recvs = calloc(qp->depth, sizeof *qp->recvs);
	qp->base = (struct ibv_qp){.context = pd->context, .pd = pd, .send_cq = init->send_cq, .recv_cq = init->recv_cq, .qp_type = IBV_QPT_RC};
	lock();
	if (++last_qpn == MAX_QP)
		abort(); // numbers are not reused
	qps[qp->base.qp_num = last_qpn] = qp;
	unlock();
	return &qp->base;
}

int ibv_modify_qp(struct ibv_qp *base, struct ibv_qp_attr *attr, int mask) {
	struct qp *qp = (struct qp *)base;
	lock();
	if (mask & IBV_QP_DEST_QPN)
		qp->attr.dest_qp_num = attr->dest_qp_num;
	if (mask & IBV_QP_STATE)
		base->state = qp->attr.qp_state = attr->qp_state;
	flush_recvs(qp);
	unlock();
	return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init) {
	*attr = ((struct qp *)qp)->attr;
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
	lock();
	qps[qp->qp_num] = NULL;
	unlock();
	free(((struct qp *)qp)->recvs);
	return release(qp);
}

// The device and its memory.

struct ibv_device **ibv_get_device_list(int *count) {
	static struct ibv_device *list[] = {&device, NULL};
	*count = 1;
	return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
	struct ibv_context *context = malloc(sizeof *context);
	*context = (struct ibv_context){
		.device = device, .async_fd = eventfd(0, EFD_CLOEXEC), .num_comp_vectors = 1,
		.ops = {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send, .post_recv = post_recv},
	};
	return context;
}

int ibv_close_device(struct ibv_context *context) {
	close(context->async_fd);
	return release(context);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
	*attr = (struct ibv_device_attr){
		.max_mr_size = UINT64_MAX, .max_qp = MAX_QP, .max_qp_wr = MAX_DEPTH, .max_sge = MAX_SGE, .max_sge_rd = MAX_SGE,
		.max_cq = MAX_QP, .max_cqe = MAX_DEPTH, .max_mr = 1 << 20, .max_pd = MAX_QP,
		.max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .phys_port_cnt = 1,
	};
	return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *compat) {
	struct ibv_port_attr attr = {
		.state = IBV_PORT_ACTIVE, .max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_4096, .gid_tbl_len = 1,
		.max_msg_sz = 1 << 30, .lid = 1, .link_layer = IBV_LINK_LAYER_INFINIBAND,
	};
	memcpy(compat, &attr, offsetof(struct ibv_port_attr, flags)); // as much as the oldest callers have
	return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
	*gid = (union ibv_gid){.raw = {0xfe, 0x80, [15] = 1}};
	return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
	errno = EAGAIN;
	return -1;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
	struct ibv_pd *pd = calloc(1, sizeof *pd);
	pd->context = context;
	return pd;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access) {
	static atomic_uint last_key;
	uint32_t key = ++last_key;
	struct ibv_mr *mr = malloc(sizeof *mr);
	*mr = (struct ibv_mr){.context = pd->context, .pd = pd, .addr = addr, .length = length, .lkey = key, .rkey = key};
	return mr;
}

void ibv_free_device_list(struct ibv_device **list) {}
void ibv_ack_async_event(struct ibv_async_event *event) {}
__be64 ibv_get_device_guid(struct ibv_device *device) { return 1; }
int ibv_fork_init(void) { return 0; }
int ibv_dealloc_pd(struct ibv_pd *pd) { return release(pd); }
int ibv_dereg_mr(struct ibv_mr *mr) { return release(mr); }
struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) { return unsupported(); }
int ibv_destroy_ah(struct ibv_ah *ah) { return EOPNOTSUPP; }
struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init) { return unsupported(); }
int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask) { return EOPNOTSUPP; }
int ibv_destroy_srq(struct ibv_srq *srq) { return EOPNOTSUPP; }
