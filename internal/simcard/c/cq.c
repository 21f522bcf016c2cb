// Completion queues, as libmlx5 reads them (rdma-core: providers/mlx5/cq.c).
#include "simcard.h"

enum { CONSUMED, ARM };        // the doorbell record's words
enum { INDEX_MASK = 0xffffff }; // of the counts in them
static const u32 ARM_SEEN = UINT32_MAX;

int create_cq(struct command *c) {
	const struct ib_uverbs_create_cq *in = c->in;
	const struct mlx5_ib_create_cq *driver = (const void *)(in + 1);
	// libmlx5 has rounded the size up to a power of two.
	if ((in->cqe + 1) / 2 > c->context->card->max_cqe || driver->cqe_size != sizeof(struct mlx5_cqe64))
		return EINVAL;
	struct cq *cq = new_object(c->context, CQ, sizeof *cq, (in->cqe + 1) * sizeof(struct mlx5_cqe64));
	if (!cq)
		return ENOMEM;
	cq->object.user_handle = in->user_handle;
	cq->entries = POINTER(driver->buf_addr);
	cq->doorbell = POINTER(driver->db_addr);
	cq->doorbell[ARM] = ARM_SEEN;
	cq->size = in->cqe + 1;
	cq->channel_fd = in->comp_channel;
	struct ib_uverbs_create_cq_resp *out = c->out;
	out->cqe = in->cqe;
	out->cq_handle = ((struct mlx5_ib_create_cq_resp *)(out + 1))->cqn = cq->object.handle;
	return 0;
}

// A queue that overruns is lost for good, and takes down each queue pair that then completes on it.
static bool has_room(struct cq *cq, struct qp *qp) {
	if (!cq->overrun && ((cq->produced - read_doorbell(&cq->doorbell[CONSUMED])) & INDEX_MASK) >= cq->size) {
		cq->overrun = true;
		raise_event(&cq->object, IBV_EVENT_CQ_ERR);
	}
	if (cq->overrun && qp->attr.qp_state != IBV_QPS_ERR) {
		raise_event(&qp->object, IBV_EVENT_QP_FATAL);
		fail(qp);
	}
	return !cq->overrun;
}

void complete(struct cq *cq, struct qp *qp, struct mlx5_cqe64 *entry, u8 opcode, u16 counter, bool solicited) {
	if (!has_room(cq, qp))
		return;
	entry->srqn_uidx = htobe32(qp->user_index);
	entry->sop_drop_qpn |= htobe32(qp->object.handle);
	entry->wqe_counter = htobe16(counter);
	// The last byte hands the entry over, by a bit that flips on each lap.
	u8 *slot = cq->entries + sizeof *entry * (cq->produced & (cq->size - 1));
	memcpy(slot, entry, sizeof *entry - 1);
	__atomic_store_n(&slot[sizeof *entry - 1], entry->op_own | opcode << 4 | !!(cq->produced & cq->size), __ATOMIC_RELEASE);
	cq->produced++;
	if (solicited)
		cq->last_solicited = cq->produced;
}

void complete_in_error(struct cq *cq, struct qp *qp, u8 opcode, u16 counter, u8 syndrome) {
	union {
		struct mlx5_err_cqe error;
		struct mlx5_cqe64 entry;
	} u = {.error.syndrome = syndrome};
	complete(cq, qp, &u.entry, opcode, counter, true);
}

// An arming says how much the program has consumed, so entries that already wait raise an
// event too. It counts only if it follows the reading of the last event.
void notify(struct cq *cq) {
	if (read_doorbell(&cq->doorbell[ARM]) != ARM_SEEN) {
		u32 arming = be32toh(__atomic_exchange_n(&cq->doorbell[ARM], ARM_SEEN, __ATOMIC_ACQ_REL));
		if ((arming >> 28 & 3) == (cq->arm_sequence & 3)) {
			cq->solicited_only = arming & MLX5_CQ_DB_REQ_NOT_SOL && (!cq->armed || cq->solicited_only);
			cq->armed = true;
			cq->armed_at = arming & INDEX_MASK;
		}
	}
	u32 unseen = ((cq->solicited_only ? cq->last_solicited : cq->produced) - cq->armed_at) & INDEX_MASK;
	if (cq->armed && unseen && unseen <= INDEX_MASK / 2) {
		cq->armed = false;
		cq->arm_sequence++;
		push_event(cq->channel_fd, cq->object.user_handle, 0, &cq->notices_read);
	}
}
