/* Implements the connection thread. It moves bytes between zmtp.c and session.c, and holds the
 * library's lock except while it waits in poll(). */
#include "link.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "host.h"
#include "session.h"
#include "zmtp.h"

#define DEFAULT_URL "ipc:///run/ftbus/agent.sock"
#define SCHEME "ipc://"
#define FIRST_RETRY_S 0.02
#define MAX_RETRY_S 1.0
#define STARTING_S 2.0

/* The state of the connection thread. It is under the library's lock. */
struct link {
    pthread_t thread;
    int wake_fd; /* an eventfd, by which other threads end this one's poll() */
    bool woken, stopping;
    struct zmtp zmtp;
    struct session session;
    struct text untried; /* the rest of `urls`, in this round */
    double opened, retry_due, retry_s, starting_until;
    char urls[];
};

static struct link *running;

static void send_goodbye(struct link *link) {
    session_end(&link->session, &link->zmtp.out);
    if (link->zmtp.socket >= 0)
        zmtp_write(&link->zmtp);
}

/* Closes the connection. If no URL is left to try, it warns and sets the time of the next round. */
static void fail(struct link *link, const char *error, double now) {
    if (link->session.answered && now - link->opened > MAX_RETRY_S)
        link->retry_s = FIRST_RETRY_S;
    if (!link->untried.data) {
        WARN_ONCE("no bus at %s (%s); events wait, and it keeps trying", link->urls, error);
        /* Jitter, or a restarted agent would meet all its ranks at once. */
        link->retry_due = now + link->retry_s * (0.5 + (double)(host_random() % 1000) / 1000);
        link->retry_s = link->retry_s < MAX_RETRY_S / 2 ? link->retry_s * 2 : MAX_RETRY_S;
        link->starting_until = 0;
    }
    send_goodbye(link);
    zmtp_close(&link->zmtp);
}

/* Connects to the next URL. This and the two functions below return an error, or NULL. */
static const char *connect_next(struct link *link, double now) {
    if (!link->untried.data)
        link->untried = text_of(link->urls);
    struct text url = text_trimmed(text_split(&link->untried, ','));
    size_t scheme = strlen(SCHEME);
    if (url.size < scheme || memcmp(url.data, SCHEME, scheme) != 0)
        return "FTBUS_URL must name the node socket, as ipc://PATH";
    link->opened = now;
    session_begin(&link->session, now);
    return zmtp_open(&link->zmtp, (struct text){url.data + scheme, url.size - scheme});
}

static const char *receive(struct link *link) {
    const char *error = zmtp_read(&link->zmtp);
    double now = host_now();
    struct value messages, message;
    while (!error && !(error = zmtp_next(&link->zmtp, &messages)) && messages.kind != NIL)
        while (!error && value_next(&messages, &message))
            error = session_receive(&link->session, message, &link->zmtp.out, now);
    return error;
}

static const char *exchange(struct link *link, double now) {
    const char *error = receive(link);
    if (!error)
        error = session_keep_alive(&link->session, &link->zmtp.out, now);
    if (!error && link->zmtp.ready)
        session_send(&link->session, &link->zmtp.out);
    return error ? error : zmtp_write(&link->zmtp);
}

static int new_wake_fd(void) {
    return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
}

/* Releases the lock until the socket is ready, a ping or retry is due, or `wake` is called. */
static void wait_for_work(struct link *link) {
    double due = link->zmtp.socket < 0 ? link->retry_due : link->session.ping_due;
    double wait_s = due - host_now();
    struct pollfd watched[] = {
        {link->wake_fd, POLLIN, 0},
        {link->zmtp.socket, link->zmtp.out.size ? POLLIN | POLLOUT : POLLIN, 0},
    };
    host_unlock();
    poll(watched, 2, wait_s > 0 ? (int)(wait_s * 1000) + 1 : 0);
    host_lock();
    if (watched[0].revents & POLLNVAL) /* the host has closed all its descriptors */
        link->wake_fd = new_wake_fd();
    else if (link->woken)
        eventfd_read(link->wake_fd, &(eventfd_t){0});
    link->woken = false;
}

static void *run(void *argument) {
    struct link *link = argument;
    host_lock();
    while (!link->stopping) {
        double now = host_now();
        const char *error = NULL;
        if (link->zmtp.socket < 0 && now >= link->retry_due)
            error = connect_next(link, now);
        if (!error && link->zmtp.socket >= 0)
            error = exchange(link, now);
        if (error)
            fail(link, error, now);
        host_broadcast();
        wait_for_work(link);
    }
    host_unlock();
    return NULL;
}

static void release(struct link *link) {
    if (link->wake_fd >= 0)
        close(link->wake_fd);
    free(link);
}

static void start(void) {
    const char *given = secure_getenv("FTBUS_URL");
    const char *urls = given && *given ? given : DEFAULT_URL;
    struct link *link = calloc(1, sizeof *link + strlen(urls) + 1);
    if (!link)
        return;
    strcpy(link->urls, urls);
    link->zmtp.socket = -1;
    link->retry_s = FIRST_RETRY_S;
    link->starting_until = host_now() + STARTING_S;
    link->wake_fd = new_wake_fd();
    if (link->wake_fd < 0)
        WARN_ONCE("cannot start: %s", strerror(errno));
    if (link->wake_fd >= 0 && host_spawn(&link->thread, "ftb-link", run, link))
        running = link;
    else
        release(link);
}

static void wake(struct link *link) {
    if (!link->woken)
        eventfd_write(link->wake_fd, 1);
    link->woken = true;
}

void link_wake(void) {
    if (running)
        wake(running);
    else
        start();
}

void link_wake_to_send(void) {
    /* Otherwise the answer that the thread is waiting for will wake it. */
    if (!running || (running->session.answered && !running->session.batch_id))
        link_wake();
}

void link_retry_now(void) {
    if (running) {
        running->retry_due = 0;
        running->retry_s = FIRST_RETRY_S;
    }
    link_wake();
}

void link_stop(void) {
    struct link *link = running;
    if (!link)
        return;
    running = NULL;
    link->stopping = true;
    /* The thread may be polling the socket, so it is closed only once the thread has ended. */
    send_goodbye(link);
    wake(link);
    host_broadcast();
    host_join(link->thread);
    zmtp_close(&link->zmtp);
    release(link);
}

void link_abandon(void) {
    if (!running)
        return;
    session_end(&running->session, &running->zmtp.out);
    zmtp_close(&running->zmtp);
    release(running);
    running = NULL;
}

bool link_is_starting(void) {
    return running && !running->session.answered && host_now() < running->starting_until;
}

bool link_is_connected(void) {
    return running && running->zmtp.socket >= 0;
}

bool link_expects_broker(void) {
    return running && (running->session.has_broker || host_now() < running->starting_until);
}

struct text link_node(void) {
    return running ? FIELD(running->session.node) : text_of("");
}
