// A few functions of libibverbs, wrapped to wake the card after a post, and to give libmlx5 the
// habits of the provider that a profile describes. Every call ends in the real libraries.
#include "simcard.h"

#include <dlfcn.h>

static struct ibv_context_ops real; // libmlx5's, and the same for each card

#define REAL(function) ((typeof(function) *)dlvsym(RTLD_NEXT, #function, "IBVERBS_1.1"))

static const struct card *card_of(const struct ibv_context *context) { return file_at(context->cmd_fd)->card; }

static int rung(int result) {
	if (!machine.spin)
		ring();
	return result;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) { return rung(real.post_send(qp, wr, bad)); }
static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) { return rung(real.post_recv(qp, wr, bad)); }
static int post_srq_recv(struct ibv_srq *q, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) { return rung(real.post_srq_recv(q, wr, bad)); }
static int arm(struct ibv_cq *cq, int solicited_only) { return rung(real.req_notify_cq(cq, solicited_only)); }

// Room comes back as the card answers a read, which is sooner than on mana: that waits for the poll.
static int post_within_read_queue(struct ibv_qp *qp, struct ibv_send_wr *wr, u32 regions) {
	u32 size = read_queue_bytes(regions);
	lock();
	struct qp *q = owned(file_at(qp->context->cmd_fd), qp->handle, QP);
	bool fits = !q || q->attr.qp_state == IBV_QPS_ERR || q->reads_posted - q->reads_retired + size <= q->object.card->read_queue;
	int error = fits ? real.post_send(qp, wr, &wr) : EINVAL;
	if (q && !error)
		q->reads_posted += size;
	unlock();
	return error;
}

// as_written returns the SGEs that the provider gives its card. They may lie in room.
static struct ibv_sge *as_written(const struct card *card, struct ibv_sge *list, int n, struct ibv_sge room[MAX_SPANS]) {
	if (!card->repeats_first_sge || n > MAX_SPANS)
		return list;
	for (int i = 0; i < n; i++)
		room[i] = list[0];
	return room;
}

static int post_one(const struct card *card, struct ibv_qp *qp, struct ibv_send_wr wr) {
	u64 length = 0;
	u32 regions = 0;
	struct ibv_sge room[MAX_SPANS];
	wr.sg_list = as_written(card, wr.sg_list, wr.num_sge, room);
	if (card->inlines_first_sge && wr.send_flags & IBV_SEND_INLINE)
		wr.num_sge = 1;
	if ((card->assumes_sge >> wr.opcode & 1 && !wr.num_sge) || (card->drops_read_sges && wr.opcode == IBV_WR_RDMA_READ))
		wr.num_sge = 1;
	for (int i = 0; i < wr.num_sge; i++) {
		length += wr.sg_list[i].length;
		regions += wr.sg_list[i].length > 0;
	}
	wr.next = NULL;
	if (!(card->opcodes >> wr.opcode & 1) || (card->posts_only_in_rts && qp->state != IBV_QPS_RTS))
		return EINVAL;
	if (card->ignores_inline)
		wr.send_flags &= ~IBV_SEND_INLINE;
	if (wr.send_flags & IBV_SEND_INLINE && length > card->max_inline)
		return EINVAL;
	if (wr.opcode == IBV_WR_RDMA_READ && (u64)wr.num_sge > card->max_read_sge)
		return EINVAL;
	if (wr.opcode == IBV_WR_RDMA_READ && card->read_queue)
		return post_within_read_queue(qp, &wr, regions);
	return real.post_send(qp, &wr, &(struct ibv_send_wr *){NULL});
}

static int post_send_as_other(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
	for (; wr; wr = wr->next) {
		int error = post_one(card_of(qp->context), qp, *wr);
		if (error) {
			*bad = wr;
			return rung(error);
		}
	}
	return rung(0);
}

static int post_recv_as_other(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
	const struct card *card = card_of(qp->context);
	bool refused = card->posts_only_in_rts && (qp->state == IBV_QPS_RESET || qp->state == IBV_QPS_ERR);
	for (; wr; wr = wr->next) {
		struct ibv_recv_wr one = {.wr_id = wr->wr_id, .sg_list = wr->sg_list, .num_sge = wr->num_sge ? wr->num_sge : (int)card->assumes_recv_sge};
		struct ibv_sge room[MAX_SPANS];
		one.sg_list = as_written(card, one.sg_list, one.num_sge, room);
		int error = refused ? EINVAL : real.post_recv(qp, &one, &(struct ibv_recv_wr *){NULL});
		if (error) {
			*bad = wr;
			return rung(error);
		}
	}
	return rung(0);
}

static int arm_unless_solicited(struct ibv_cq *cq, int solicited_only) { return solicited_only ? -EOPNOTSUPP : arm(cq, 0); }

static bool is_mlx5(const struct card *card) { return card->inline_grant == GRANT_AS_MLX5; }

static int by_node(const void *a, const void *b) {
	return strverscmp((*(struct ibv_device *const *)a)->dev_name, (*(struct ibv_device *const *)b)->dev_name);
}

// The library lists devices as the file system does. Tests need the machine's order.
EXPORT struct ibv_device **(ibv_get_device_list)(int *count) {
	int n = 0;
	struct ibv_device **list = REAL(ibv_get_device_list)(&n);
	if (list)
		qsort(list, n, sizeof *list, by_node);
	if (count)
		*count = n;
	return list;
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device) {
	struct ibv_context *context = REAL(ibv_open_device)(device);
	if (!context)
		return NULL;
	const struct card *card = card_of(context);
	struct ibv_context_ops *ops = &context->ops;
	lock();
	if (!real.post_send)
		real = *ops;
	unlock();
	if (!machine.spin) {
		ops->post_send = post_send;
		ops->post_recv = post_recv;
		ops->post_srq_recv = post_srq_recv;
		ops->req_notify_cq = arm;
	}
	if (!is_mlx5(card)) {
		ops->post_send = post_send_as_other;
		ops->post_recv = post_recv_as_other;
	}
	if (card->no_solicited_arm)
		ops->req_notify_cq = arm_unless_solicited;
	if (!card->has_alloc_mw)
		ops->alloc_mw = NULL;
	return context;
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
	const struct card *card = card_of(pd->context);
	if (is_mlx5(card))
		return REAL(ibv_create_qp)(pd, attr);
	u32 asked = attr->cap.max_inline_data, possible = MIN(asked, card->max_inline);
	if (card->inline_grant == GRANT_OR_REFUSE && asked > possible) {
		errno = EINVAL;
		return NULL;
	}
	attr->cap.max_inline_data = possible;
	struct ibv_qp *qp = REAL(ibv_create_qp)(pd, attr);
	attr->cap.max_inline_data = qp && card->inline_grant == GRANT_CLAMPED ? possible : asked;
	return qp;
}
