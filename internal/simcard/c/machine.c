// The machine's settings, and the calls through which a test steers and watches it.
#include "simcard.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/resource.h>

struct machine machine;

static void die(const char *what, const char *detail) {
	fprintf(stderr, "simcard: %s: %s\n", what, detail);
	abort();
}

void *allocate(size_t size) {
	void *memory = calloc(1, size);
	if (!memory)
		die("calloc", strerror(errno));
	return memory;
}

static FILE *open_in_dir(const char *name, const char *mode) {
	char file[PATH_MAX];
	snprintf(file, sizeof file, "%s/%s", machine.dir, name);
	FILE *f = fopen(file, mode);
	if (!f)
		die(file, strerror(errno));
	return f;
}

static bool add_gid(struct card *card, const char *text) {
	u64 halves[2];
	struct gid *gid = &card->gids[card->ngids];
	if (card->ngids == MAX_GIDS || sscanf(text, "%16lx%16lx %u %u %u", &halves[0], &halves[1], &gid->type, &gid->ifindex, &gid->foreign) != 5)
		return false;
	memcpy(gid->raw, (u64[]){htobe64(halves[0]), htobe64(halves[1])}, sizeof gid->raw);
	card->ngids++;
	return true;
}

// The machine's own settings come first, and then each card's, after the line "card".
static bool apply(const char *name, const char *text) {
	u64 value = strtoull(text, NULL, 10);
#define SET(field)               \
	if (!strcmp(name, #field)) { \
		target->field = value;   \
		return true;             \
	}
	if (!strcmp(name, "card") && machine.ncards < MAX_CARDS) {
		machine.cards[machine.ncards].index = machine.ncards;
		machine.ncards++;
		return true;
	}
	if (!machine.ncards) {
		struct machine *target = &machine;
		MACHINE_SETTINGS(SET)
		return false;
	}
	struct card *target = &machine.cards[machine.ncards - 1];
	CARD_SETTINGS(SET)
	if (!strcmp(name, "pkey") && target->npkeys < MAX_PKEYS) {
		target->pkeys[target->npkeys++] = value;
		return true;
	}
	return !strcmp(name, "gid") && add_gid(target, text);
}

static void limit_locked_memory(void) {
	struct rlimit limit;
	getrlimit(RLIMIT_MEMLOCK, &limit);
	limit.rlim_cur = machine.locked_memory;
	if (setrlimit(RLIMIT_MEMLOCK, &limit))
		die("LockedMemory is above the hard limit (ulimit -H -l)", strerror(errno));
}

__attribute__((constructor)) static void load_settings(void) {
	const char *dir = getenv("SIMCARD_DIR");
	if (!dir)
		die("SIMCARD_DIR is not set", "start the program through package simcard");
	machine.dir = strdup(dir);
	FILE *f = open_in_dir("settings", "re");
	for (char name[32], text[96]; fscanf(f, "%31s %95[^\n]", name, text) == 2;)
		if (!apply(name, text))
			die("a setting is unknown, or one too many", name);
	fclose(f);
	if (machine.locked_memory)
		limit_locked_memory();
	if (machine.spin)
		reserve_processor();
}

// journal appends a JSON object. It keeps no descriptor, since tests count those.
void journal(const struct card *card, const char *format, ...) {
	if (!machine.journal)
		return;
	FILE *f = open_in_dir("journal", "ae");
	va_list args;
	va_start(args, format);
	fprintf(f, "{\"Card\": %u, ", card->index);
	vfprintf(f, format, args);
	fputs("}\n", f);
	va_end(args);
	fclose(f);
}

EXPORT void simcard_set_link(u32 index, enum link link) {
	struct card *card = &machine.cards[index];
	lock();
	enum link was = card->link;
	if (was != LINK_UNPLUGGED) {
		card->link = link;
		if (link == LINK_UNPLUGGED)
			disassociate(card);
		else if ((was == LINK_DOWN) != (link == LINK_DOWN))
			announce(card, link == LINK_DOWN ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE, 1);
	}
	unlock();
	ring();
}

EXPORT void simcard_refuse(u32 index, bool refusing) {
	lock();
	machine.cards[index].refusing = refusing;
	unlock();
}

EXPORT void simcard_forbid(u32 index, bool forbidden) {
	lock();
	machine.cards[index].forbidden = forbidden;
	unlock();
}

EXPORT void simcard_hold_opens(u32 index, bool held) {
	lock();
	machine.cards[index].opens_held = held;
	unlock();
}

EXPORT void simcard_count(u32 index, struct counts *into) {
	lock();
	*into = machine.cards[index].counts;
	into->pinned = pinned_bytes;
	into->rounds = rounds;
	unlock();
}
