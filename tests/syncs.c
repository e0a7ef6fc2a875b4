// Preloaded into a process under test, to stop it at a sync or to copy what it writes. See syncs.py.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static int syncs_left, copy = -1;
static char *trap;

__attribute__((constructor)) static void start(void) {
  if (getenv("KILL_AT_SYNC")) syncs_left = atoi(getenv("KILL_AT_SYNC"));
  if (getenv("STOP_AT_LINE")) trap = strdup(getenv("STOP_AT_LINE"));
  if (getenv("COPY_WRITES")) copy = open(getenv("COPY_WRITES"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  // Its children are left alone.
  unsetenv("LD_PRELOAD");
}

// Whether the last line of the file `fd` has the text that is in the file `trap`.
static int is_trapped(int fd) {
  char wanted[256] = "", path[64], *line = NULL;
  FILE *file = fopen(trap, "r");
  if (!file) return 0;
  int has_text = fgets(wanted, sizeof wanted, file) != NULL, found = 0;
  fclose(file);
  snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
  if (!has_text || !(file = fopen(path, "r"))) return 0;
  for (size_t room = 0; getline(&line, &room, file) > 0;) found = strstr(line, wanted) != NULL;
  free(line), fclose(file);
  return found;
}

int fsync(int fd) {
  if (syncs_left && !--syncs_left) raise(SIGKILL);
  if (trap && is_trapped(fd)) unlink(trap), raise(SIGSTOP);
  return syscall(SYS_fsync, fd);
}

static int is_copied(int fd) {
  struct stat found;
  return copy >= 0 && !fstat(fd, &found) && S_ISREG(found.st_mode);
}

ssize_t write(int fd, const void *bytes, size_t len) {
  if (is_copied(fd)) syscall(SYS_write, copy, bytes, len);
  return syscall(SYS_write, fd, bytes, len);
}

ssize_t pwrite64(int fd, const void *bytes, size_t len, off64_t at) {
  if (is_copied(fd)) syscall(SYS_write, copy, bytes, len);
  return syscall(SYS_pwrite64, fd, bytes, len, at);
}

ssize_t writev(int fd, const struct iovec *parts, int count) {
  if (is_copied(fd)) syscall(SYS_writev, copy, parts, count);
  return syscall(SYS_writev, fd, parts, count);
}
