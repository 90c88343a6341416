// Runs tasks in child processes, so that a crash or a broken GPU context costs one task and not the
// rest. A child takes one task after another, and so starts the GPU's driver once.
#pragma once

#include <stdbool.h>

typedef enum outcome {
    TASK_PASSED,
    TASK_FAILED,
    TASK_SPOILED_PROCESS, // failed, and the next task needs a new process
    TASK_STOPS_ALL,       // no task can work; the task has said why
} outcome;

typedef struct task_list {
    int count;
    void *user;
    outcome (*run)(void *user, int index);
    // Called in the parent when a task's process dies; `cause` is such as "Segmentation fault".
    void (*crashed)(void *user, int index, const char *cause);
} task_list;

typedef struct tally {
    int passed, failed;
    bool stopped;
} tally;

// A single task runs in this process, where a debugger can see it. Otherwise the caller must not
// have started a thread or a GPU's driver.
bool run_tasks(const task_list *tasks, int jobs, tally *result);
