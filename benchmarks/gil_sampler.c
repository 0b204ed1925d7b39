/* At each tick of a process's CPU time, notes whether the running thread holds the GIL. */

#include <signal.h>
#include <stddef.h>
#include <sys/time.h>

int PyGILState_Check(void);

static long *ticks; /* those without the GIL, and those with it */

static void note(int signal) { __sync_fetch_and_add(ticks + !!PyGILState_Check(), 1); }

void start(long *counts) {
    struct sigaction action = {.sa_handler = note, .sa_flags = SA_RESTART};
    struct itimerval every_millisecond = {{0, 1000}, {0, 1000}};
    ticks = counts;
    sigaction(SIGPROF, &action, NULL);
    setitimer(ITIMER_PROF, &every_millisecond, NULL);
}
