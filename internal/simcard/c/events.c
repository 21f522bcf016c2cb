// The kernel's open files, and the events that wait in them. An event file is an eventfd that
// is readable while a read would not block, so that any means of polling works on it.
#include "simcard.h"

#include <sys/eventfd.h>

struct event {
	struct event *next;
	struct ib_uverbs_async_event_desc description; // a channel's events are its first field
	u32 *times_read;
};

static struct file *_Atomic by_descriptor[1 << 20];
static struct file *files;

struct file *file_at(int fd) { return (unsigned)fd < LENGTH(by_descriptor) ? by_descriptor[fd] : NULL; }

struct file *add_file(int fd, enum file_kind kind, struct card *card) {
	if ((unsigned)fd >= LENGTH(by_descriptor))
		abort();
	struct file *file = allocate(sizeof *file);
	*file = (struct file){.kind = kind, .fd = fd, .card = card, .next = files, .async_fd = -1};
	return by_descriptor[fd] = files = file;
}

int open_event_file(enum file_kind kind, struct card *card) {
	int fd = eventfd(0, EFD_CLOEXEC);
	if (fd >= 0)
		add_file(fd, kind, card);
	return fd;
}

static void unlink_event(struct event **link) {
	struct event *event = *link;
	*link = event->next;
	free(event);
}

void remove_file(struct file *file) {
	if (file->kind == CONTEXT_FILE)
		free_objects(file);
	while (file->events)
		unlink_event(&file->events);
	struct file **link = &files;
	while (*link != file)
		link = &(*link)->next;
	*link = file->next;
	by_descriptor[file->fd] = NULL;
	free(file);
}

static bool is_dead(struct file *file) { return file->kind == CHANNEL_FILE && file->card->link == LINK_UNPLUGGED; }

static void wake_readers(struct file *file) {
	eventfd_write(file->fd, 1);
	file->readable = true;
}

static void quieten(struct file *file) {
	if (file->readable && !file->events && !is_dead(file)) {
		eventfd_read(file->fd, &(eventfd_t){0});
		file->readable = false;
	}
}

static struct file *event_file(int fd) {
	struct file *file = file_at(fd);
	return file && (file->kind == CHANNEL_FILE || file->kind == ASYNC_FILE) ? file : NULL;
}

void push_event(int fd, u64 element, u32 type, u32 *times_read) {
	struct file *file = event_file(fd);
	if (!file)
		return;
	struct event **link = &file->events;
	while (*link)
		link = &(*link)->next;
	*link = allocate(sizeof **link);
	**link = (struct event){.description = {.element = element, .event_type = type}, .times_read = times_read};
	wake_readers(file);
}

// drop_events takes back the unread events of an object that is being destroyed.
void drop_events(int fd, const u32 *times_read) {
	struct file *file = event_file(fd);
	if (!file)
		return;
	for (struct event **link = &file->events; *link;)
		if ((*link)->times_read == times_read)
			unlink_event(link);
		else
			link = &(*link)->next;
	quieten(file);
}

int read_event(struct file *file, void *into, size_t size) {
	struct event *event = file->events;
	if (!event)
		return is_dead(file) && !machine.mute_channels ? EIO : EAGAIN;
	memcpy(into, &event->description, MIN(size, sizeof event->description));
	if (event->times_read)
		++*event->times_read;
	unlink_event(&file->events);
	quieten(file);
	return 0;
}

void announce(struct card *card, enum ibv_event_type type, u64 element) {
	for (struct file *file = files; file; file = file->next)
		if (file->card == card && file->kind == ASYNC_FILE)
			push_event(file->fd, element, type, NULL);
}

// The kernel destroys every object and flushes nothing. Channels then give EIO, and each async
// file one last event (Linux: core/uverbs_main.c, uverbs_std_types_async_fd.c). A dead channel
// polls as EPOLLERR, as the kernel's does, but to Go's own system calls as readable.
void disassociate(struct card *card) {
	card->refusing = true;
	for (struct file *file = files; file; file = file->next) {
		if (file->card == card && file->kind == CONTEXT_FILE)
			free_objects(file);
		if (file->card == card && file->kind == CHANNEL_FILE)
			wake_readers(file);
	}
	announce(card, IBV_EVENT_DEVICE_FATAL, 0);
}
