// Runs a list of launches in order, on one team of torch's OpenMP threads.
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "vector.h"

// A wait is usually for the last few units of a launch. On a busy machine, a yield costs milliseconds.
enum { SPINS = 64, SPIN_NANOSECONDS = 200000 };

// The kernel does any range of its units, at least `grain` at a time. Its arguments follow, a word each.
struct launch {
    int (*kernel)(const void *arguments, i64 begin, i64 end);
    i64 units, grain, words;
    i64 arguments[];
};

// Units are numbered on through the launches, so two counters serve them all.
struct team {
    const struct launch *first, *end;
    i64 threads;
    atomic_int fault;
    _Alignas(128) _Atomic i64 claimed;
    _Alignas(128) _Atomic i64 finished;
};

static const struct launch *following(const struct launch *launch) {
    return (const struct launch *)(launch->arguments + launch->words);
}

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void await_units(struct team *team, i64 units) {
    for (i64 spins = 1, since = 0; team->finished < units; spins++) {
        RELAX();
        if (spins == SPINS) since = nanoseconds();
        if (spins % SPINS == 0 && nanoseconds() - since > SPIN_NANOSECONDS) sched_yield();
    }
}

// A thread waits for units and never for threads, so one that has lost its core holds up no one unless
// it has a claim. Claims shrink towards a launch's end.
static void serve(void *shared) {
    struct team *team = shared;
    i64 start = 0;
    for (const struct launch *launch = team->first; launch < team->end; launch = following(launch)) {
        i64 end = start + launch->units;
        for (i64 at = team->claimed; at < end;) {
            i64 count = MIN(MAX((end - at) / (2 * team->threads - 1), launch->grain), end - at);
            if (!atomic_compare_exchange_weak(&team->claimed, &at, at + count)) continue;
            i64 unit = at - start;
            int fault = team->fault ? DONE : launch->kernel(launch->arguments, unit, unit + count);
            if (fault) team->fault = fault;
            team->finished += count;
            at = team->claimed;
        }
        await_units(team, end);
        start = end;
    }
}

typedef void parallel(void (*)(void *), void *, unsigned threads, unsigned flags);

int run(const i64 *words, int count, int threads, parallel *in_parallel) {
    struct team team = {.first = (const void *)words, .end = (const void *)(words + count), .threads = 1};
    for (const struct launch *launch = team.first; launch < team.end; launch = following(launch))
        if (launch->units > launch->grain) team.threads = threads;
    if (team.threads > 1) in_parallel(serve, &team, team.threads, 0);
    else serve(&team);
    return team.fault;
}
