// A stand-in for libibverbs and libmlx5 with one InfiniBand device, whose
// requests complete at once. It refuses what mlx5 documents that it refuses, and
// writes what it is given to a log for the test to read. Like an old rdma-core,
// it lacks the newer GID calls. The test defines the paths LOG and SYSFS.
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

#undef ibv_query_port
#undef ibv_reg_mr

enum { DEPTH = 256, DCT_NUMBER = 0x4242 };

static void note(const char *format, ...)
{
	int fd = open(LOG, O_WRONLY | O_APPEND);
	va_list args;
	va_start(args, format);
	vdprintf(fd, format, args);
	va_end(args);
	close(fd);
}

#define NEW(type) ((type *)calloc(1, sizeof(type)))
#define REFUSE(code) (errno = (code), NULL)
#define DESTROY(name, type) int name(type *object) { free(object); return 0; }

struct cq {
	struct ibv_cq base;
	struct ibv_wc entries[DEPTH];
	struct { struct qp *qp; int sequence; } sources[DEPTH];
	unsigned head, tail;
};

struct qp {
	struct ibv_qp_ex ex;
	struct mlx5dv_qp_ex dv;
	int dc_type, room, sequence, polled, batch, setters, failure;
	struct ibv_qp_attr attr;
};

static void complete(struct ibv_qp *qp, uint64_t id, int sequence)
{
	struct cq *cq = (struct cq *)qp->send_cq;
	cq->sources[cq->head % DEPTH].qp = (struct qp *)qp;
	cq->sources[cq->head % DEPTH].sequence = sequence;
	cq->entries[cq->head++ % DEPTH] = (struct ibv_wc){
		.wr_id = id, .qp_num = qp->qp_num, .opcode = IBV_WC_RDMA_WRITE,
		.byte_len = 0xdead, .imm_data = 0xdead, .src_qp = 0xdead, // undefined for a write
	};
}

static int poll_cq(struct ibv_cq *base, int room, struct ibv_wc *out)
{
	struct cq *cq = (struct cq *)base;
	int n = 0;
	for (; n < room && cq->tail != cq->head; cq->tail++) {
		unsigned i = cq->tail % DEPTH;
		struct qp *qp = cq->sources[i].qp;
		out[n++] = cq->entries[i];
		qp->room += cq->sources[i].sequence - qp->polled;
		qp->polled = cq->sources[i].sequence;
	}
	return n;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	if (qp->qp_type == IBV_QPT_DRIVER) {
		*bad = wr;
		return EINVAL;
	}
	for (; wr; wr = wr->next)
		if (wr->send_flags & IBV_SEND_SIGNALED)
			complete(qp, wr->wr_id, 0);
	return 0;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	for (; wr; wr = wr->next)
		note("srq recv id=%lu sges=%d\n", wr->wr_id, wr->num_sge);
	return 0;
}

static struct ibv_device device = { .name = "mlx5_0", .transport_type = IBV_TRANSPORT_IB };

struct ibv_device **ibv_get_device_list(int *n)
{
	static struct ibv_device *list[] = { &device, NULL };
	snprintf(device.ibdev_path, sizeof device.ibdev_path, "%s", SYSFS);
	*n = 1;
	return list;
}

void ibv_free_device_list(struct ibv_device **list) {}
__be64 ibv_get_device_guid(struct ibv_device *d) { return htobe64(0x0102030405060708); }
int ibv_fork_init(void) { return 0; }
bool mlx5dv_is_supported(struct ibv_device *d) { return d == &device; }

struct ibv_context *ibv_open_device(struct ibv_device *d)
{
	struct ibv_context *c = NEW(struct ibv_context);
	*c = (struct ibv_context){
		.device = d, .async_fd = eventfd(0, EFD_CLOEXEC), .num_comp_vectors = 1,
		.ops = { .poll_cq = poll_cq, .post_send = post_send, .post_srq_recv = post_srq_recv },
	};
	return c;
}

int ibv_close_device(struct ibv_context *c)
{
	close(c->async_fd);
	free(c);
	return 0;
}

int ibv_query_device(struct ibv_context *c, struct ibv_device_attr *a)
{
	*a = (struct ibv_device_attr){
		.vendor_id = 0x02c9, .phys_port_cnt = 1, .max_mr_size = -1, .max_qp_wr = DEPTH, .max_cqe = DEPTH,
		.max_sge = 4, .max_sge_rd = 4, .max_srq = 1, .max_srq_wr = DEPTH, .max_srq_sge = 4,
		.max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .atomic_cap = IBV_ATOMIC_HCA,
	};
	return 0;
}

int ibv_query_port(struct ibv_context *c, uint8_t port, struct _compat_ibv_port_attr *out)
{
	*(struct ibv_port_attr *)out = (struct ibv_port_attr){
		.state = IBV_PORT_ACTIVE, .max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_2048, .gid_tbl_len = 4, .lid = 9,
	};
	return 0;
}

int ibv_query_gid(struct ibv_context *c, uint8_t port, int index, union ibv_gid *gid)
{
	*gid = (union ibv_gid){ 0 };
	if (index % 2)
		*gid = (union ibv_gid){ .raw = { 0xfe, 0x80, [15] = index } };
	return 0;
}

int ibv_get_async_event(struct ibv_context *c, struct ibv_async_event *e) { return errno = EAGAIN, -1; }
void ibv_ack_async_event(struct ibv_async_event *e) {}
struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *c) { return REFUSE(EMFILE); }
int ibv_get_cq_event(struct ibv_comp_channel *c, struct ibv_cq **cq, void **context) { return errno = EAGAIN, -1; }
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned n) {}
struct ibv_pd *ibv_alloc_pd(struct ibv_context *c) { return NEW(struct ibv_pd); }
struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t n, int access) { return NEW(struct ibv_mr); }
struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *a) { return NEW(struct ibv_srq); }
int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *a, int mask) { return 0; }

DESTROY(ibv_destroy_comp_channel, struct ibv_comp_channel)
DESTROY(ibv_dealloc_pd, struct ibv_pd)
DESTROY(ibv_dereg_mr, struct ibv_mr)
DESTROY(ibv_destroy_srq, struct ibv_srq)
DESTROY(ibv_destroy_cq, struct ibv_cq)
DESTROY(ibv_destroy_ah, struct ibv_ah)
DESTROY(ibv_destroy_qp, struct ibv_qp)

struct ibv_cq *ibv_create_cq(struct ibv_context *c, int n, void *context, struct ibv_comp_channel *ch, int vector)
{
	struct cq *cq = NEW(struct cq);
	cq->base.cqe = DEPTH;
	return &cq->base;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *a)
{
	struct ibv_ah *ah = NEW(struct ibv_ah);
	ah->handle = a->dlid;
	return ah;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *a)
{
	struct qp *qp = NEW(struct qp);
	qp->ex.qp_base = (struct ibv_qp){ .send_cq = a->send_cq, .qp_num = 17, .qp_type = a->qp_type };
	qp->room = a->cap.max_send_wr;
	return &qp->ex.qp_base;
}

int ibv_modify_qp(struct ibv_qp *base, struct ibv_qp_attr *a, int mask)
{
	static const int needed[3][4] = {
		[MLX5DV_DCTYPE_DCT] = {
			[IBV_QPS_INIT] = IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT,
			[IBV_QPS_RTR] = IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU,
			[IBV_QPS_RTS] = -1,
		},
		[MLX5DV_DCTYPE_DCI] = {
			[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
			[IBV_QPS_RTR] = IBV_QP_PATH_MTU,
			[IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
		},
	};
	struct qp *qp = (struct qp *)base;
	if (qp->dc_type && a->qp_state <= IBV_QPS_RTS && mask != (needed[qp->dc_type][a->qp_state] | IBV_QP_STATE))
		return EINVAL;
	if (mask & IBV_QP_AV) {
		qp->attr = *a;
		note("path lid=%d sl=%d class=%d index=%d mtu=%d\n", a->ah_attr.dlid, a->ah_attr.sl,
		     a->ah_attr.grh.traffic_class, a->ah_attr.grh.sgid_index, 128 << a->path_mtu);
	}
	if (qp->dc_type == MLX5DV_DCTYPE_DCT && a->qp_state == IBV_QPS_RTR)
		base->qp_num = DCT_NUMBER;
	qp->attr.qp_state = a->qp_state;
	return 0;
}

int ibv_query_qp(struct ibv_qp *base, struct ibv_qp_attr *a, int mask, struct ibv_qp_init_attr *created)
{
	*a = ((struct qp *)base)->attr;
	return 0;
}

// A request is one builder and then two setters, for its data and its address.
static void build(struct ibv_qp_ex *ex)
{
	struct qp *qp = (struct qp *)ex;
	if (qp->setters != 2)
		qp->failure = EINVAL;
	if (++qp->batch > qp->room) // mlx5 would now write over a live request
		note("OVERFLOW ");
	if (ex->wr_flags & IBV_SEND_SIGNALED)
		complete(&ex->qp_base, ex->wr_id, qp->sequence + qp->batch);
	qp->setters = 0;
	note("id=%lu flags=%u ", ex->wr_id, ex->wr_flags);
}

#define BUILDER(name, params, ...) static void name params { build(ex); note(__VA_ARGS__); }
#define EX struct ibv_qp_ex *ex
BUILDER(wr_send, (EX), "send")
BUILDER(wr_send_imm, (EX, __be32 imm), "send imm=%x", be32toh(imm))
BUILDER(wr_read, (EX, uint32_t key, uint64_t addr), "read %x@%lx", key, addr)
BUILDER(wr_write, (EX, uint32_t key, uint64_t addr), "write %x@%lx", key, addr)
BUILDER(wr_write_imm, (EX, uint32_t key, uint64_t addr, __be32 imm), "write %x@%lx imm=%x", key, addr, be32toh(imm))
BUILDER(wr_add, (EX, uint32_t key, uint64_t addr, uint64_t n), "add %x@%lx %lx", key, addr, n)
BUILDER(wr_swap, (EX, uint32_t key, uint64_t addr, uint64_t old, uint64_t new), "swap %x@%lx %lx %lx", key, addr, old, new)

static void set_sges(EX, size_t n, const struct ibv_sge *sges)
{
	((struct qp *)ex)->setters++;
	for (size_t i = 0; i < n; i++)
		note(" sge=%u", sges[i].length);
}

static void set_inline(EX, size_t n, const struct ibv_data_buf *bufs)
{
	((struct qp *)ex)->setters++;
	for (size_t i = 0; i < n; i++)
		note(" inline=%.*s", (int)bufs[i].length, (char *)bufs[i].addr);
}

static void set_dc_addr(struct mlx5dv_qp_ex *dv, struct ibv_ah *ah, uint32_t dct, uint64_t key)
{
	((struct qp *)((char *)dv - offsetof(struct qp, dv)))->setters++;
	note(" lid=%u dct=%x key=%lx\n", ah->handle, dct, key);
}

static void wr_start(EX)
{
	struct qp *qp = (struct qp *)ex;
	qp->batch = qp->failure = 0;
	qp->setters = 2;
}

static int wr_complete(EX)
{
	struct qp *qp = (struct qp *)ex;
	if (qp->failure || qp->setters != 2)
		return qp->failure ?: EINVAL;
	qp->room -= qp->batch;
	qp->sequence += qp->batch;
	note("posted %d\n", qp->batch);
	return 0;
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *c, struct ibv_qp_init_attr_ex *a, struct mlx5dv_qp_init_attr *dv)
{
	int type = dv->dc_init_attr.dc_type, target = type == MLX5DV_DCTYPE_DCT;
	uint64_t mask = dv->comp_mask & ~MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS;
	if (mask != dv->comp_mask && dv->create_flags == MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE)
		note("no scatter\n");
	if (!mask && a->qp_type != IBV_QPT_DRIVER && a->comp_mask == IBV_QP_INIT_ATTR_PD && a->pd)
		return ibv_create_qp(a->pd, (struct ibv_qp_init_attr *)a);
	if (a->qp_type != IBV_QPT_DRIVER || !a->pd || !a->recv_cq || mask != MLX5DV_QP_INIT_ATTR_MASK_DC ||
	    a->comp_mask != (IBV_QP_INIT_ATTR_PD | (target ? 0 : IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)) ||
	    (a->srq != NULL) != target || a->cap.max_recv_wr)
		return REFUSE(EINVAL);
	struct qp *qp = (struct qp *)ibv_create_qp(a->pd, (struct ibv_qp_init_attr *)a);
	qp->dc_type = type;
	if (target) {
		qp->ex.qp_base.qp_num = 0;
		note("target key=%lx inline=%u\n", dv->dc_init_attr.dct_access_key, a->cap.max_inline_data);
		return &qp->ex.qp_base;
	}
	note("initiator ops=%lx\n", a->send_ops_flags);
	qp->dv.wr_set_dc_addr = set_dc_addr;
	qp->ex = (struct ibv_qp_ex){
		.qp_base = qp->ex.qp_base, .wr_start = wr_start, .wr_complete = wr_complete,
		.wr_send = wr_send, .wr_send_imm = wr_send_imm, .wr_rdma_read = wr_read,
		.wr_rdma_write = wr_write, .wr_rdma_write_imm = wr_write_imm,
		.wr_atomic_fetch_add = wr_add, .wr_atomic_cmp_swp = wr_swap,
		.wr_set_sge_list = set_sges, .wr_set_inline_data_list = set_inline,
	};
	return &qp->ex.qp_base;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp) { return (struct ibv_qp_ex *)qp; }
struct mlx5dv_qp_ex *mlx5dv_qp_ex_from_ibv_qp_ex(EX) { return &((struct qp *)ex)->dv; }
