// The kernel's objects: their handles, which of them uses which, and the memory that they pin.
#include "simcard.h"

#include <sys/resource.h>

enum { FIRST_HANDLE = 256 };

static struct object *by_handle[MAX_OBJECTS];
static u32 last_handle = FIRST_HANDLE, total;
struct list live[KINDS];
u64 pinned_bytes;

// Each object counts its whole pages, even those that another has pinned (Linux: core/umem.c).
static bool may_pin(u64 bytes) {
	struct rlimit limit;
	return !machine.locked_memory || !bytes || (!getrlimit(RLIMIT_MEMLOCK, &limit) && pinned_bytes + bytes <= limit.rlim_cur);
}

void *new_object(struct file *context, enum kind kind, size_t size, u64 pinned) {
	pinned = (pinned + PAGE - 1) / PAGE * PAGE;
	if (total == MAX_OBJECTS - FIRST_HANDLE || !may_pin(pinned))
		return NULL;
	do
		last_handle = last_handle + 1 < MAX_OBJECTS ? last_handle + 1 : FIRST_HANDLE;
	while (by_handle[last_handle]);
	struct object *object = allocate(size);
	*object = (struct object){
		.kind = kind, .handle = last_handle, .place = live[kind].n, .pinned = pinned, .context = context, .card = context->card,
	};
	total++;
	pinned_bytes += pinned;
	object->card->counts.objects++;
	return by_handle[last_handle] = live[kind].items[live[kind].n++] = object;
}

void *object_at(u32 handle, enum kind kind) {
	struct object *object = handle < MAX_OBJECTS ? by_handle[handle] : NULL;
	return object && object->kind == kind ? object : NULL;
}

void *owned(struct file *context, u32 handle, enum kind kind) {
	struct object *object = object_at(handle, kind);
	return object && object->context == context ? object : NULL;
}

// use returns used, which may be NULL, and which cannot now be destroyed before its user.
void *use(struct object *user, void *used) {
	struct object **slot = user->uses;
	while (*slot)
		slot++;
	if ((*slot = used))
		(*slot)->users++;
	return used;
}

void raise_event(struct object *object, enum ibv_event_type type) {
	push_event(object->context->async_fd, object->user_handle, type, &object->events_read);
}

void free_object(struct object *object) {
	if (object->kind == CQ)
		drop_events(((struct cq *)object)->channel_fd, &((struct cq *)object)->notices_read);
	if (object->kind == REGION || object->kind == WINDOW)
		release_key((struct key *)object);
	drop_events(object->context->async_fd, &object->events_read);
	for (u32 i = 0; i < LENGTH(object->uses) && object->uses[i]; i++)
		object->uses[i]->users--;
	struct list *list = &live[object->kind];
	list->items[object->place] = list->items[--list->n];
	list->items[object->place]->place = object->place;
	by_handle[object->handle] = NULL;
	total--;
	pinned_bytes -= object->pinned;
	object->card->counts.objects--;
	free(object);
}

// An object uses only those of earlier kinds.
void free_objects(struct file *context) {
	for (int kind = KINDS - 1; kind >= 0; kind--)
		for (u32 i = live[kind].n; i-- > 0;)
			if (live[kind].items[i]->context == context)
				free_object(live[kind].items[i]);
}
