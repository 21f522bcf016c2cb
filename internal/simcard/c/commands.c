// The commands that are written to a device node.
#include "simcard.h"

static int query_device(struct command *c) {
	const struct card *card = c->context->card;
	const u32 many = MAX_OBJECTS / 4;
	*(struct ib_uverbs_query_device_resp *)c->out = (struct ib_uverbs_query_device_resp){
		.node_guid = htobe64(card->guid), .sys_image_guid = htobe64(card->guid),
		.vendor_id = card->vendor, .vendor_part_id = card->part, .phys_port_cnt = 1, .max_pkeys = card->npkeys,
		.device_cap_flags = card->window_caps, .atomic_cap = card->atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE,
		.max_mr_size = UINT64_MAX, .page_size_cap = ~(u64)(PAGE - 1),
		.max_qp = many, .max_cq = many, .max_mr = many, .max_pd = many, .max_ah = many, .max_mw = card->window_caps ? many : 0,
		.max_qp_wr = card->max_depth, .max_cqe = card->max_cqe, .max_sge = card->max_sge, .max_sge_rd = card->max_read_sge,
		.max_qp_rd_atom = card->max_reads, .max_qp_init_rd_atom = card->max_reads,
		.max_srq = card->max_srq, .max_srq_wr = card->max_srq ? card->max_depth - 1 : 0, .max_srq_sge = card->max_srq ? card->max_sge : 0,
	};
	return 0;
}

static int query_port(struct command *c) {
	enum { POLLING = 2, PHYSICALLY_UP = 5 };
	const struct card *card = c->context->card;
	if (((struct ib_uverbs_query_port *)c->in)->port_num != 1)
		return EINVAL;
	bool down = card->link == LINK_DOWN;
	*(struct ib_uverbs_query_port_resp *)c->out = (struct ib_uverbs_query_port_resp){
		.state = down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE, .phys_state = down ? POLLING : PHYSICALLY_UP,
		.link_layer = card->link_layer, .lid = card->lid, .flags = card->needs_grh ? IBV_QPF_GRH_REQUIRED : 0,
		.max_mtu = IBV_MTU_4096, .active_mtu = card->mtu, .active_width = card->width, .active_speed = card->speed,
		.max_msg_sz = card->max_message, .gid_tbl_len = MAX_GIDS, .pkey_tbl_len = card->npkeys,
	};
	return 0;
}

static int allocate_pd(struct command *c) {
	struct object *pd = new_object(c->context, PD, sizeof *pd, 0);
	if (!pd)
		return ENOMEM;
	((struct ib_uverbs_alloc_pd_resp *)c->out)->pd_handle = pd->handle;
	return 0;
}

// libmlx5 keeps the address itself, and asks the kernel only on Ethernet.
static int create_ah(struct command *c) {
	const struct ib_uverbs_create_ah *in = c->in;
	struct object *pd = owned(c->context, in->pd_handle, PD);
	path p = {.is_global = in->attr.is_global, .sgid_index = in->attr.grh.sgid_index, .port_num = in->attr.port_num};
	if (!pd || !valid_path(c->context->card, &p))
		return EINVAL;
	struct object *ah = new_object(c->context, AH, sizeof *ah, 0);
	if (!ah)
		return ENOMEM;
	use(ah, pd);
	((struct ib_uverbs_create_ah_resp *)c->out)->ah_handle = ah->handle;
	return 0;
}

static int create_channel(struct command *c) {
	int fd = open_event_file(CHANNEL_FILE, c->context->card);
	((struct ib_uverbs_create_comp_channel_resp *)c->out)->fd = fd;
	return fd < 0 ? errno : 0;
}

// Every destroy names its object first, after the address of the response if there is one.
// The response counts the events that were read, which the library then waits to see acknowledged.
static int destroy(struct command *c, enum kind kind) {
	u32 *in = c->in, *out = c->out;
	struct object *object = owned(c->context, in[out ? 2 : 0], kind);
	if (!object)
		return EINVAL;
	if (object->users)
		return EBUSY;
	if (kind == CQ)
		*out++ = ((struct cq *)object)->notices_read;
	if (out)
		*out = object->events_read;
	free_object(object);
	return 0;
}

static int dispatch(struct command *c, u32 number) {
	switch (number) {
	case IB_USER_VERBS_CMD_QUERY_DEVICE: return query_device(c);
	case IB_USER_VERBS_CMD_QUERY_PORT: return query_port(c);
	case IB_USER_VERBS_CMD_ALLOC_PD: return allocate_pd(c);
	case IB_USER_VERBS_CMD_CREATE_AH: return create_ah(c);
	case IB_USER_VERBS_CMD_REG_MR: return register_region(c);
	case IB_USER_VERBS_CMD_ALLOC_MW: return allocate_window(c);
	case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: return create_channel(c);
	case IB_USER_VERBS_CMD_CREATE_CQ: return create_cq(c);
	case IB_USER_VERBS_CMD_CREATE_SRQ: return create_srq(c);
	case IB_USER_VERBS_CMD_MODIFY_SRQ: return modify_srq(c);
	case IB_USER_VERBS_CMD_CREATE_QP: return create_qp(c);
	case IB_USER_VERBS_CMD_MODIFY_QP: return modify_qp(c);
	case IB_USER_VERBS_CMD_QUERY_QP: return query_qp(c);
	case IB_USER_VERBS_CMD_DEALLOC_PD: return destroy(c, PD);
	case IB_USER_VERBS_CMD_DESTROY_AH: return destroy(c, AH);
	case IB_USER_VERBS_CMD_DEREG_MR: return destroy(c, REGION);
	case IB_USER_VERBS_CMD_DEALLOC_MW: return destroy(c, WINDOW);
	case IB_USER_VERBS_CMD_DESTROY_CQ: return destroy(c, CQ);
	case IB_USER_VERBS_CMD_DESTROY_SRQ: return destroy(c, SRQ);
	case IB_USER_VERBS_CMD_DESTROY_QP: return destroy(c, QP);
	}
	return EOPNOTSUPP;
}

int write_command(struct file *context, const void *buffer) {
	const struct ib_uverbs_cmd_hdr *header = buffer;
	u32 number = header->command & IB_USER_VERBS_CMD_COMMAND_MASK;
	struct command c = {.context = context, .in = (void *)(header + 1)};
	if (header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED) {
		if (number != IB_USER_VERBS_CMD_MODIFY_QP) // which DC needs
			return EOPNOTSUPP;
		struct ib_uverbs_ex_cmd_hdr *extended = c.in;
		c.in = extended + 1;
		c.out = POINTER(extended->response);
		c.driver_out = extended->provider_out_words ? POINTER(extended->response + 8 * header->out_words) : NULL;
	} else if (header->out_words) {
		c.out = POINTER(*(u64 *)c.in);
		memset(c.out, 0, 4 * header->out_words);
	}
	return dispatch(&c, number);
}
