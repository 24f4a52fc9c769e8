/*
 * passwords.h
 *	  Keeps the passwords in our functions' arguments out of the log and the statistics views.
 */
#ifndef REPLICATE_PASSWORDS_H
#define REPLICATE_PASSWORDS_H

extern void passwords_install_hooks(void);

#endif
