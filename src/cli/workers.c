#include "workers.h"

#include "report.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { IDLE = -1 };

typedef struct worker {
    pid_t process;
    int task; // or IDLE
} worker;

// In memory that the parent and its children share.
typedef struct board {
    atomic_int next, passed, failed;
    atomic_bool stopped;
    worker workers[];
} board;

static void work(const task_list *tasks, board *shared, worker *self) {
    outcome last = TASK_PASSED;
    while (last != TASK_SPOILED_PROCESS && !shared->stopped) {
        int index = shared->next++;
        if (index >= tasks->count) return;
        self->task = index;
        last = tasks->run(tasks->user, index);
        self->task = IDLE;
        if (last == TASK_STOPS_ALL)
            shared->stopped = true;
        else if (last == TASK_PASSED)
            shared->passed++;
        else
            shared->failed++;
    }
}

static bool start_worker(const task_list *tasks, board *shared, worker *slot) {
    slot->task = IDLE;
    fflush(NULL);
    pid_t process = fork();
    if (process < 0) return fail("cannot start a process: %s", strerror(errno));
    if (process == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        work(tasks, shared, slot);
        exit(EXIT_SUCCESS);
    }
    slot->process = process;
    return true;
}

// Accounts for a worker that has ended. Fails if it ended badly with no task to blame.
static bool settle(const task_list *tasks, board *shared, const worker *ended, int status) {
    char cause[64];
    if (WIFSIGNALED(status))
        snprintf(cause, sizeof cause, "%s", strsignal(WTERMSIG(status)));
    else
        snprintf(cause, sizeof cause, "exit status %d", WEXITSTATUS(status));
    if (ended->task == IDLE) return status == 0 || fail("a child process ended with: %s", cause);
    tasks->crashed(tasks->user, ended->task, cause);
    shared->failed++;
    return true;
}

static bool supervise(const task_list *tasks, board *shared, int jobs) {
    signal(SIGCHLD, SIG_DFL); // if it is ignored, wait() tells nothing
    bool healthy = true;
    for (int i = 0; i < jobs && healthy; i++)
        healthy = start_worker(tasks, shared, &shared->workers[i]);
    int status;
    for (pid_t process; (process = wait(&status)) > 0;) {
        for (worker *slot = shared->workers; slot < shared->workers + jobs; slot++) {
            if (slot->process != process) continue;
            if (!settle(tasks, shared, slot, status)) healthy = false;
            if (healthy && shared->next < tasks->count && !shared->stopped)
                healthy = start_worker(tasks, shared, slot);
        }
    }
    return healthy;
}

bool run_tasks(const task_list *tasks, int jobs, tally *result) {
    if (jobs > tasks->count) jobs = tasks->count;
    size_t size = sizeof(board) + jobs * sizeof(worker);
    board *shared = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED) return fail("cannot map shared memory: %s", strerror(errno));
    bool healthy = true;
    if (tasks->count == 1)
        work(tasks, shared, shared->workers);
    else
        healthy = supervise(tasks, shared, jobs);
    *result = (tally){shared->passed, shared->failed, shared->stopped};
    munmap(shared, size);
    return healthy;
}
