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
#define LAST_RETRY_S 1.0
#define STARTING_S 2.0

struct link {
    pthread_t thread;
    int bell; /* an eventfd */
    bool rung, stopping;
    struct zmtp zmtp;
    struct session session;
    struct text untried; /* the rest of `urls`, in this round */
    double opened, retry_due, retry_s, starting_until;
    char urls[];
};

static struct link *running;

static void say_goodbye(struct link *link) {
    session_end(&link->session, &link->zmtp.out);
    if (link->zmtp.socket >= 0)
        zmtp_write(&link->zmtp);
}

static void fail(struct link *link, const char *trouble, double now) {
    if (link->session.answered && now - link->opened > LAST_RETRY_S)
        link->retry_s = FIRST_RETRY_S;
    if (!link->untried.data) {
        WARN_ONCE("no bus at %s (%s); events wait, and it keeps trying", link->urls, trouble);
        /* Jitter, or a restarted agent would meet all its ranks at once. */
        link->retry_due = now + link->retry_s * (0.5 + (double)(host_random() % 1000) / 1000);
        link->retry_s = link->retry_s < LAST_RETRY_S / 2 ? link->retry_s * 2 : LAST_RETRY_S;
        link->starting_until = 0;
    }
    say_goodbye(link);
    zmtp_close(&link->zmtp);
}

static const char *dial(struct link *link, double now) {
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

static const char *listen_once(struct link *link) {
    const char *trouble = zmtp_read(&link->zmtp);
    double now = host_now();
    struct value messages, message;
    while (!trouble && !(trouble = zmtp_next(&link->zmtp, &messages)) && messages.kind != NIL)
        while (!trouble && value_next(&messages, &message))
            trouble = session_hear(&link->session, message, &link->zmtp.out, now);
    return trouble;
}

static const char *converse(struct link *link, double now) {
    const char *trouble = listen_once(link);
    if (!trouble)
        trouble = session_keep_alive(&link->session, &link->zmtp.out, now);
    if (!trouble && link->zmtp.ready)
        session_speak(&link->session, &link->zmtp.out);
    return trouble ? trouble : zmtp_write(&link->zmtp);
}

static int new_bell(void) {
    return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
}

static void rest(struct link *link) {
    double due = link->zmtp.socket < 0 ? link->retry_due : link->session.ping_due;
    double rest_s = due - host_now();
    struct pollfd watched[] = {
        {link->bell, POLLIN, 0},
        {link->zmtp.socket, link->zmtp.out.size ? POLLIN | POLLOUT : POLLIN, 0},
    };
    host_unlock();
    poll(watched, 2, rest_s > 0 ? (int)(rest_s * 1000) + 1 : 0);
    host_lock();
    if (watched[0].revents & POLLNVAL) /* the host has closed all its descriptors */
        link->bell = new_bell();
    else if (link->rung)
        eventfd_read(link->bell, &(eventfd_t){0});
    link->rung = false;
}

static void *run(void *argument) {
    struct link *link = argument;
    host_lock();
    while (!link->stopping) {
        double now = host_now();
        const char *trouble = NULL;
        if (link->zmtp.socket < 0 && now >= link->retry_due)
            trouble = dial(link, now);
        if (!trouble && link->zmtp.socket >= 0)
            trouble = converse(link, now);
        if (trouble)
            fail(link, trouble, now);
        host_announce();
        rest(link);
    }
    host_unlock();
    return NULL;
}

static void release(struct link *link) {
    if (link->bell >= 0)
        close(link->bell);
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
    link->bell = new_bell();
    if (link->bell < 0)
        WARN_ONCE("cannot start: %s", strerror(errno));
    if (link->bell >= 0 && host_spawn(&link->thread, "ftb-link", run, link))
        running = link;
    else
        release(link);
}

static void ring(struct link *link) {
    if (!link->rung)
        eventfd_write(link->bell, 1);
    link->rung = true;
}

void link_wake(void) {
    if (running)
        ring(running);
    else
        start();
}

void link_wake_to_send(void) {
    /* Otherwise the answer that the thread is waiting for will wake it. */
    if (!running || (running->session.answered && !running->session.batch_id))
        link_wake();
}

void link_hurry(void) {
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
    say_goodbye(link);
    ring(link);
    host_announce();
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
