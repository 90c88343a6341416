#include "processes.h"

#include "report.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

bool run_program(const char *const *words, bool shown, int *status) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!shown) posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    pid_t child;
    int error = posix_spawnp(&child, words[0], &actions, NULL, (char *const *)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error) return fail("cannot run %s: %s", words[0], strerror(error));
    int how;
    while (waitpid(child, &how, 0) < 0)
        if (errno != EINTR) return fail("cannot wait for %s: %s", words[0], strerror(errno));
    *status = WIFSIGNALED(how) ? 128 + WTERMSIG(how) : WEXITSTATUS(how);
    return true;
}

const char *create_temporary_folder(pool *memory) {
    const char *base = getenv("TMPDIR");
    if (!base || !*base) base = "/tmp";
    const char *path = mkdtemp(pool_format(memory, "%s/tenon-XXXXXX", base));
    if (!path) record_failure("cannot make a folder in %s: %s", base, strerror(errno));
    return path;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status;
    (void)kind;
    (void)place;
    (void)remove(path);
    return 0;
}

void remove_folder(const char *path) {
    enum { OPEN_FOLDERS = 8 };
    if (path) nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}
