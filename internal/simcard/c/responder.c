// The far end of a request: its receive queue, and the memory that the request names.
#include "simcard.h"

enum { GRH_SIZE = 40, CQE_ROOM = 32 };

static void copy(const struct span *to, u32 nto, const struct span *from, u32 nfrom) {
	const struct span *to_end = to + nto, *from_end = from + nfrom;
	for (u64 written = 0, read = 0; to < to_end && from < from_end;) {
		u64 n = MIN(to->length - written, from->length - read);
		if (n)
			memmove(to->bytes + written, from->bytes + read, n);
		if ((written += n) == to->length)
			to++, written = 0;
		if ((read += n) == from->length)
			from++, read = 0;
	}
}

struct receive {
	const struct mlx5_wqe_data_seg *segments;
	u32 nsegments;
	u16 counter;
};

static u16 receives_waiting(const struct qp *qp) {
	if (qp->srq)
		return read_doorbell(qp->srq->doorbell) - qp->srq->taken;
	return qp->receive_slots ? read_doorbell(&qp->doorbell[MLX5_RCV_DBR]) - qp->receives_taken : 0;
}

// A receive queue is a ring, and a shared one a linked list.
static struct receive take_receive(struct qp *qp) {
	struct srq *srq = qp->srq;
	if (!srq) {
		u16 counter = qp->receives_taken++;
		u8 *slot = qp->receives + ((counter & (qp->receive_slots - 1)) << qp->receive_shift);
		return (struct receive){(void *)slot, (1u << qp->receive_shift) / sizeof(struct mlx5_wqe_data_seg), counter};
	}
	struct mlx5_wqe_srq_next_seg *link = (void *)(srq->entries + (srq->head << srq->shift));
	struct receive taken = {(void *)(link + 1), (1u << srq->shift) / sizeof(struct mlx5_wqe_data_seg) - 1, srq->head};
	srq->head = be16toh(link->next_wqe_index);
	srq->taken++;
	if (receives_waiting(qp) < srq->limit) {
		srq->limit = 0;
		raise_event(&srq->object, IBV_EVENT_SRQ_LIMIT_REACHED);
	}
	return taken;
}

bool flush_receives(struct qp *qp) {
	bool worked = false;
	for (; qp->attr.qp_state == IBV_QPS_ERR && !qp->srq && receives_waiting(qp); worked = true)
		complete_in_error(qp->recv_cq, qp, MLX5_CQE_RESP_ERR, qp->receives_taken++, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
	return worked;
}

// refuse returns the requester's syndrome. A reliable connection fails at both ends.
static int refuse(struct qp *qp, int syndrome) {
	if (qp->service == RC && qp->attr.qp_state != IBV_QPS_ERR) {
		raise_event(&qp->object, syndrome == MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
		fail(qp);
	}
	return syndrome;
}

// scatter returns the receiver's syndrome.
static int scatter(struct qp *qp, struct receive into, const struct span *data, u32 ndata, u64 length, struct mlx5_cqe64 *entry) {
	// A small message goes in the completion. libmlx5 copies it at the poll, and only it checks the room.
	if (length && length <= CQE_ROOM && qp->scatters_to_cqe) {
		entry->op_own = MLX5_INLINE_SCATTER_32;
		copy(&(struct span){(u8 *)entry, CQE_ROOM}, 1, data, ndata);
		return 0;
	}
	struct span spans[MAX_SPANS];
	u32 n = 0;
	for (u64 room = 0; room < length; room += spans[n++].length) {
		const struct mlx5_wqe_data_seg *segment = &into.segments[n];
		if (n == into.nsegments || be32toh(segment->lkey) == MLX5_INVALID_LKEY)
			return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
		spans[n].length = segment->byte_count ? be32toh(segment->byte_count) : 1u << 31;
		if (!resolve_region(qp->srq ? qp->srq->pd : qp->pd, be32toh(segment->lkey), be64toh(segment->addr), IBV_ACCESS_LOCAL_WRITE, &spans[n]))
			return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
	}
	copy(spans, n, data, ndata);
	return 0;
}

static int scatter_datagram(struct qp *from, struct request *r, struct receive into, struct mlx5_cqe64 *entry) {
	u8 grh[GRH_SIZE] = {0};
	struct span data[1 + MAX_SPANS] = {{grh, sizeof grh}};
	memcpy(data + 1, r->local, r->nlocal * sizeof *data);
	if (r->path.is_global) {
		write_grh(from->object.card, r, grh);
		entry->flags_rqpn |= htobe32(1 << 28);
	}
	entry->byte_cnt = htobe32(GRH_SIZE + r->length);
	return scatter(r->peer, into, data, 1 + r->nlocal, GRH_SIZE + r->length, entry);
}

static u8 receive_opcode(u8 opcode) {
	switch (opcode) {
	case MLX5_OPCODE_RDMA_WRITE_IMM: return MLX5_CQE_RESP_WR_IMM;
	case MLX5_OPCODE_SEND_IMM: return MLX5_CQE_RESP_SEND_IMM;
	case MLX5_OPCODE_SEND_INVAL: return MLX5_CQE_RESP_SEND_INV;
	}
	return MLX5_CQE_RESP_SEND;
}

static int deliver(struct qp *from, struct request *r) {
	struct qp *qp = r->peer;
	struct receive into = take_receive(qp);
	struct mlx5_cqe64 entry = {
		.slid = htobe16(from->object.card->lid), .flags_rqpn = htobe32(r->path.sl << 24 | from->object.handle),
		.imm_inval_pkey = r->immediate, .byte_cnt = htobe32(r->length),
	};
	int syndrome = 0;
	if (qp->service == UD)
		syndrome = scatter_datagram(from, r, into, &entry);
	else if (!is_write(r->opcode))
		syndrome = scatter(qp, into, r->local, r->nlocal, r->length, &entry);
	if (!syndrome && r->opcode == MLX5_OPCODE_SEND_INVAL && !invalidate_window(qp, be32toh(r->immediate)))
		syndrome = MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR;
	if (!syndrome) {
		complete(qp->recv_cq, qp, &entry, receive_opcode(r->opcode), into.counter, r->flags & MLX5_WQE_CTRL_SOLICITED);
		return 0;
	}
	complete_in_error(qp->recv_cq, qp, MLX5_CQE_RESP_ERR, into.counter, syndrome);
	if (qp->service != DCT)
		fail(qp);
	return syndrome == MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR ? MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR : MLX5_CQE_SYNDROME_REMOTE_OP_ERR;
}

static bool resolve_target(const struct request *r, struct span *target) {
	u32 access = is_write(r->opcode) ? IBV_ACCESS_REMOTE_WRITE : is_atomic(r->opcode) ? IBV_ACCESS_REMOTE_ATOMIC : IBV_ACCESS_REMOTE_READ;
	*target = (struct span){.length = r->length};
	return r->peer->attr.qp_access_flags & access && resolve_remote(r->peer, r->remote_key, r->remote_address, access, target);
}

static int access_memory(struct request *r) {
	struct span target;
	if (is_atomic(r->opcode) && r->remote_address % sizeof(u64))
		return refuse(r->peer, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
	if (!resolve_target(r, &target))
		return refuse(r->peer, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
	if (is_write(r->opcode)) {
		copy(&target, 1, r->local, r->nlocal);
	} else if (is_atomic(r->opcode)) {
		u64 *word = (u64 *)target.bytes;
		bool swapped = r->peer->object.card->swapped_atomics;
		u64 value = r->fetched = swapped ? __builtin_bswap64(*word) : *word;
		if (r->opcode == MLX5_OPCODE_ATOMIC_FA)
			value += r->operand;
		else if (value == r->compare)
			value = r->operand;
		*word = swapped ? __builtin_bswap64(value) : value;
	}
	return 0;
}

static bool within_limits(const struct qp *from, const struct request *r, u32 reads_in_flight) {
	const struct ib_uverbs_modify_qp *ours = &r->peer->attr;
	if (from->service != RC)
		return true;
	if (fetches(r->opcode) && reads_in_flight >= ours->max_dest_rd_atomic)
		return false;
	return from->attr.path_mtu == ours->path_mtu || r->length <= 128u << MIN(from->attr.path_mtu, ours->path_mtu);
}

// respond does all but answer a read or an atomic, which is left to finish_fetch.
int respond(struct qp *from, struct request *r, u32 reads_in_flight) {
	bool one_sided = is_write(r->opcode) || fetches(r->opcode), needs_receive = !one_sided || r->opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
	if (from->service == DCI && r->dc_key != r->peer->dc_key)
		return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
	if (needs_receive && !receives_waiting(r->peer))
		return NOT_READY;
	if (!within_limits(from, r, reads_in_flight))
		return refuse(r->peer, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
	from->sent++;
	r->peer->accepted++;
	int syndrome = one_sided ? access_memory(r) : 0;
	return !syndrome && needs_receive ? deliver(from, r) : syndrome;
}

int finish_fetch(struct request *r) {
	struct span source = {(u8 *)&r->fetched, sizeof r->fetched};
	if (!is_atomic(r->opcode) && !resolve_target(r, &source))
		return refuse(r->peer, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
	copy(r->local, r->nlocal, &source, 1);
	return 0;
}
