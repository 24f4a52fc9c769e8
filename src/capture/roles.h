/*
 * roles.h
 *	  Statements about roles that change published objects, and that no event trigger describes.
 */
#ifndef REPLICATE_ROLES_H
#define REPLICATE_ROLES_H

#include "nodes/nodes.h"

extern char *roles_describe(const Node *statement);
extern void roles_announce(const Node *statement, const char *dependents);

#endif
