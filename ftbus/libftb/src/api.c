/* Implements FTB's nine public functions.
 *
 * Each takes the library's lock, and checks its arguments in the same order as the original, so
 * that a call with two mistakes returns the same code.
 */
#include "callbacks.h"
#include "event.h"
#include "filter.h"
#include "host.h"
#include "identity.h"
#include "link.h"
#include "outbox.h"
#include "process.h"
#include "stream.h"

#define GREETING_S 0.5
#define SUBSCRIBING_S 2.0
#define LAST_CALLBACK_S 1.0

static int unlocked(int code) {
    host_unlock();
    return code;
}

/* Makes the call with the lock held, and gives its code. */
#define UNDER_LOCK(call) (process_enter() ? unlocked(call) : FTB_ERR_GENERAL)

static int connect_client(const FTB_client_t *info, FTB_client_handle_t *handle) {
    int code = info && handle ? client_add(info, handle) : FTB_ERR_NULL_POINTER;
    if (code)
        return code;
    link_wake();
    /* Wait briefly for the agent, so that handles get the node's name, and so that the warning
     * about a missing bus comes from this call. */
    for (double until = host_now() + GREETING_S; link_is_starting() && host_wait(until);)
        continue;
    return FTB_SUCCESS;
}

static int declare(const FTB_client_handle_t *handle, const char *path,
                   const FTB_event_info_t *events, int count) {
    struct client *client;
    int code = client_find(handle, &client);
    if (code)
        return code;
    if (!path && !events && count > 0)
        return FTB_ERR_NULL_POINTER;
    size_t known = client->schema.count;
    if (path)
        code = schema_add_file(&client->schema, path, FIELD(client->prototype.event_space));
    for (int i = 0; !path && !code && i < count; i++)
        code = schema_add(&client->schema, FIELD(events[i].event_name), FIELD(events[i].severity));
    if (code)
        client->schema.count = known;
    return code;
}

static int publish(const FTB_client_handle_t *handle, const char *event_name,
                   const FTB_event_properties_t *properties, FTB_event_handle_t *event_handle) {
    struct client *client;
    int code = client_find(handle, &client);
    if (code || !event_handle)
        return code ? code : FTB_ERR_NULL_POINTER;
    struct text name = text_within(event_name ? event_name : "", FTB_MAX_EVENT_NAME);
    const FTB_event_info_t *declared = schema_find(&client->schema, name);
    if (!declared)
        return FTB_ERR_INVALID_EVENT_NAME;
    uint8_t type = properties ? properties->event_type : EVENT_NORMAL;
    if (type != EVENT_NORMAL && type != EVENT_RESPONSE)
        return FTB_ERR_INVALID_EVENT_TYPE;

    client->prototype.seqnum++;
    FTB_receive_event_t event = client->prototype;
    SET_FIELD(event.event_name, name);
    SET_FIELD(event.severity, FIELD(declared->severity));
    identity_issue(&event.incoming_src);
    SET_FIELD(event.incoming_src.hostname, link_node());
    event.event_type = type;
    if (properties)
        memcpy(event.event_payload, properties->event_payload, sizeof event.event_payload);
    if (!outbox_add(&event))
        return FTB_ERR_GENERAL;
    handle_of(&event, event_handle);
    link_wake_to_send();
    process_throttle();
    return FTB_SUCCESS;
}

/* Returns the id of a handle's subscription. It is kept in the filter's unused payload. */
static uint64_t id_in(const FTB_subscribe_handle_t *handle) {
    return get_big_endian((const uint8_t *)handle->subscription_event.event_payload, 8);
}

static int find_subscription(const FTB_subscribe_handle_t *handle, struct client **client,
                             struct subscription **subscription) {
    int code = client_find(&handle->client_handle, client);
    *subscription = !code && handle->valid ? client_subscription(*client, id_in(handle)) : NULL;
    return code ? code : *subscription ? FTB_SUCCESS : FTB_ERR_INVALID_HANDLE;
}

/* Waits a short while for the broker to confirm a subscription. It takes a copy of the handle,
 * since a callback may change the caller's meanwhile. */
static void await_broker(FTB_subscribe_handle_t handle) {
    struct client *client;
    struct subscription *subscription;
    double until = host_now() + SUBSCRIBING_S;
    while (!find_subscription(&handle, &client, &subscription) && !subscription->begun &&
           link_expects_broker() && host_wait(until))
        continue;
    if (subscription)
        subscription->awaited = false;
}

static int subscribe(FTB_subscribe_handle_t *made, const FTB_client_handle_t *handle,
                     const char *string, callback_function *callback, void *argument) {
    struct client *client;
    int code = made ? client_find(handle, &client) : FTB_ERR_NULL_POINTER;
    if (code || client->leaving)
        return code ? code : FTB_ERR_INVALID_HANDLE;
    uint8_t style = callback ? FTB_SUBSCRIPTION_NOTIFY : FTB_SUBSCRIPTION_POLLING;
    if (!(client->style & style))
        return FTB_ERR_NOT_SUPPORTED;
    struct subscription wanted = {.callback = callback, .argument = argument, .awaited = true};
    struct subscription *added;
    if ((code = filter_parse(string, &wanted.filter)))
        return code;
    if ((callback && !callbacks_start(client)) || !(added = client_subscribe(client, &wanted)))
        return FTB_ERR_GENERAL;
    *made = (FTB_subscribe_handle_t){client->handle, wanted.filter, style, .valid = 1};
    put_big_endian((uint8_t *)made->subscription_event.event_payload, 8, added->id);
    stream_close(client);
    link_wake();
    await_broker(*made);
    return FTB_SUCCESS;
}

static int unsubscribe(FTB_subscribe_handle_t *handle) {
    struct client *client;
    struct subscription *subscription;
    int code = handle ? find_subscription(handle, &client, &subscription) : FTB_ERR_NULL_POINTER;
    if (code)
        return code;
    FTB_client_handle_t owner = client->handle;
    uint64_t id = subscription->id;
    handle->valid = 0;
    client_unsubscribe(client, subscription);
    stream_close(client);
    link_wake();
    /* Wait for a running callback, since the caller may free its argument next. The wait is
     * bounded, since the caller may also hold a lock that the callback needs. */
    double until = host_now() + LAST_CALLBACK_S;
    while (!client_find(&owner, &client) && callbacks_are_in(client, id) && host_wait(until))
        continue;
    return FTB_SUCCESS;
}

static int poll_event(const FTB_subscribe_handle_t *handle, FTB_receive_event_t *event) {
    struct client *client;
    struct subscription *subscription;
    int code = event ? find_subscription(handle, &client, &subscription) : FTB_ERR_NULL_POINTER;
    if (code)
        return code;
    if (!(client->style & FTB_SUBSCRIPTION_POLLING))
        return FTB_ERR_NOT_SUPPORTED;
    return client_poll(client, &subscription->filter, event) ? FTB_SUCCESS : FTB_GOT_NO_EVENT;
}

static int disconnect(const FTB_client_handle_t *handle) {
    struct client *client;
    int code = client_find(handle, &client);
    if (code || client->leaving)
        return code ? code : FTB_ERR_INVALID_HANDLE;
    client->leaving = true;
    callbacks_stop(client); /* first, since its last callback may publish */
    stream_close(client);
    client_remove(client);
    link_wake();
    process_flush();
    if (!clients)
        process_leave_bus();
    return FTB_SUCCESS;
}

int FTB_Connect(const FTB_client_t *client_info, FTB_client_handle_t *client_handle) {
    return UNDER_LOCK(connect_client(client_info, client_handle));
}

int FTB_Declare_publishable_events(FTB_client_handle_t client_handle, const char *schema_file,
                                   const FTB_event_info_t *event_info, int num_events) {
    return UNDER_LOCK(declare(&client_handle, schema_file, event_info, num_events));
}

int FTB_Publish(FTB_client_handle_t client_handle, const char *event_name,
                const FTB_event_properties_t *event_properties, FTB_event_handle_t *event_handle) {
    return UNDER_LOCK(publish(&client_handle, event_name, event_properties, event_handle));
}

int FTB_Subscribe(FTB_subscribe_handle_t *subscribe_handle, FTB_client_handle_t client_handle,
                  const char *subscription_str, callback_function *callback, void *arg) {
    return UNDER_LOCK(subscribe(subscribe_handle, &client_handle, subscription_str, callback, arg));
}

int FTB_Unsubscribe(FTB_subscribe_handle_t *subscribe_handle) {
    return UNDER_LOCK(unsubscribe(subscribe_handle));
}

int FTB_Poll_event(FTB_subscribe_handle_t shandle, FTB_receive_event_t *receive_event) {
    return UNDER_LOCK(poll_event(&shandle, receive_event));
}

int FTB_Disconnect(FTB_client_handle_t client_handle) {
    return UNDER_LOCK(disconnect(&client_handle));
}

int FTB_Get_event_handle(const FTB_receive_event_t receive_event,
                         FTB_event_handle_t *event_handle) {
    if (!event_handle)
        return FTB_ERR_NULL_POINTER;
    return handle_of(&receive_event, event_handle) ? FTB_SUCCESS : FTB_ERR_EVENTSPACE_FORMAT;
}

int FTB_Compare_event_handles(const FTB_event_handle_t event_handle1,
                              const FTB_event_handle_t event_handle2) {
    return handles_equal(&event_handle1, &event_handle2) ? FTB_SUCCESS : FTB_FAILURE;
}
